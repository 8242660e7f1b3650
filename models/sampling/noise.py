"""A batch's random numbers. Each item has its own generator, and draws on the CPU in float32.

So a seed gives the same noise on every device, in every dtype and in any batch.
"""

import hashlib
import time
from collections.abc import Sequence

import torch

from models.wire import NoiseState


class Noise:
    def __init__(self, seeds: Sequence[int], states: Sequence[NoiseState] = ()) -> None:
        """`states`, if given, continue from where an earlier stage stopped."""
        # Pass these to a scheduler that draws noise itself. Its draws are left out of `sha256`.
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self.seconds = 0.0
        self._drawn = [state.drawn for state in states] or [b""] * len(seeds)
        for generator, state in zip(self.generators, states, strict=False):
            generator.set_state(torch.tensor(state.generator))

    def draw(self, *shape: int) -> torch.Tensor:
        """[batch, *shape] on the CPU. Each item gets the same noise as it would alone."""
        start = time.perf_counter()
        draws = [torch.randn(shape, generator=g, dtype=torch.float32) for g in self.generators]
        self._drawn = [old + new.numpy().tobytes() for old, new in zip(self._drawn, draws, strict=True)]
        self.seconds += time.perf_counter() - start
        return torch.stack(draws)

    def sha256(self) -> list[str]:
        return [hashlib.sha256(drawn).hexdigest() for drawn in self._drawn]

    def states(self, *, with_draws: bool) -> list[NoiseState]:
        pairs = zip(self.generators, self._drawn, strict=True)
        return [NoiseState(g.get_state().numpy(), drawn if with_draws else b"") for g, drawn in pairs]

    def bytes_drawn(self) -> list[int]:
        return [len(drawn) for drawn in self._drawn]

    def save_state(self, since: Sequence[int]) -> list[tuple[bytes, bytes]]:
        """For each item: its generator's state, and what it has drawn since `bytes_drawn` gave `since`."""
        items = zip(self.generators, self._drawn, since, strict=True)
        return [(g.get_state().numpy().tobytes(), drawn[start:]) for g, drawn, start in items]

    def load_state(self, state: Sequence[tuple[bytes, bytes]]) -> None:
        """Call it when as much has been drawn as `since` said."""
        for item, (generator, (position, drawn)) in enumerate(zip(self.generators, state, strict=True)):
            if len(position) != len(generator.get_state()):
                raise ValueError("the state is from another kind of generator")
            generator.set_state(torch.frombuffer(bytearray(position), dtype=torch.uint8))
            self._drawn[item] += drawn
