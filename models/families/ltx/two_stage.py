"""Two stages as one run: a clip is denoised at half its size, upsampled, and refined for a few more steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch

from models.families.ltx.upsampler_config import at_half_size
from models.families.protocol import Batch, Sampler
from models.sampling.noise import Noise
from models.sampling.preview import PreviewSource
from models.sampling.step_cache import FINAL_EXACT_STEPS
from models.tensors import Tensors


class Stage(Sampler, PreviewSource, Protocol):
    """The sampler of one stage."""


@dataclass(frozen=True)
class Refinement:
    """The second stage, which cannot be made until the first has its result."""

    steps: int
    upsample: Callable[[torch.Tensor], torch.Tensor]
    start: Callable[[Tensors, Noise], Stage]  # from the upsampled result, and the source of its first noise
    loras: Mapping[str, float] = field(default_factory=dict)


def first_stage_of(batch: Batch) -> Batch:
    return replace(batch, specs=[at_half_size(spec) for spec in batch.specs])


class TwoStageSampler(Sampler):
    """The latents are upsampled as the second stage's first step begins.

    So a step's dump has the size at which it ran, and a run that is paused at the change saves small latents.
    """

    def __init__(self, batch: Batch, first: Stage, refinement: Refinement) -> None:
        self._batch, self._stage, self._refinement = batch, first, refinement
        self._change, self._shapes = first.steps, [first.latents.shape]  # of each stage that has begun
        self.steps, self.latents = first.steps + refinement.steps, first.latents

    def branches(self, step: int) -> Sequence[str]:
        own = self._enter(step)
        return self._stage.branches(own)

    def predict(self, step: int, branches: Sequence[str]) -> list[Tensors]:
        own = self._enter(step)
        return self._stage.predict(own, branches)

    def advance(self, step: int, predictions: Mapping[str, Tensors]) -> None:
        own = self._enter(step)
        self._stage.advance(own, predictions)
        self.latents = self._stage.latents

    def result(self) -> Tensors:
        return self._stage.result()

    def phase(self, step: int) -> object:
        """The first stage's last steps, and the few of the second, are each a phase, so none is skipped."""
        return max(step, self._change - FINAL_EXACT_STEPS - 1)

    def added_loras(self, step: int) -> Mapping[str, float]:
        return self._refinement.loras if step >= self._change else {}

    def shape_after(self, steps: int) -> torch.Size:
        return self._shapes[steps > self._change]

    def preview_frames(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._stage.preview_frames()

    def save_state(self) -> dict[str, Any]:
        return {"refining": self._refining, "stage": self._stage.save_state()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        if state["refining"]:
            # Only the shapes matter, as the state replaces the values. The batch's noise is restored apart.
            self._refine(_blank_at_twice_the_size, Noise([0] * len(self._batch.specs)))
        self._stage.load_state(state["stage"])
        self.latents = self._stage.latents

    @property
    def _refining(self) -> bool:
        return len(self._shapes) > 1

    def _enter(self, step: int) -> int:
        """Begins the second stage if it is due. Returns the step's number within its stage."""
        if step < self._change:
            return step
        if not self._refining:
            self._refine(self._refinement.upsample, self._batch.noise)
        return step - self._change

    def _refine(self, enlarge: Callable[[torch.Tensor], torch.Tensor], noise: Noise) -> None:
        result = self._stage.result()
        self._stage = self._refinement.start(result | {"video": enlarge(result["video"])}, noise)
        self._shapes.append(self._stage.latents.shape)


def _blank_at_twice_the_size(video: torch.Tensor) -> torch.Tensor:
    *others, height, width = video.shape
    return video.new_zeros((*others, 2 * height, 2 * width))
