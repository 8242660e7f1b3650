"""Step caching, for the `acceleration` field: skips forward passes and estimates their predictions.

Which steps are skipped depends only on the step count, so all ranks agree without communicating.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from models.tensors import Tensors

Predictions = dict[str, Tensors]
FINAL_EXACT_STEPS = 2  # always computed, because no later step could correct an error in them


@dataclass(frozen=True)
class Preset:
    warmup: float  # the fraction of steps, at the start, that are all computed: they decide the composition
    interval: int  # after those, one step in this many is computed, and the rest are extrapolated
    cfg_until: float  # after this fraction only cond is computed, with the cached CFG delta (uncond - cond)


PRESETS = {
    "exact": Preset(warmup=1, interval=1, cfg_until=1),
    "fast": Preset(warmup=0.1, interval=3, cfg_until=1),
    "fastest": Preset(warmup=0.1, interval=5, cfg_until=0.8),
}


class StepCache:
    """Decides, for one batch, whether each step's predictions are computed or estimated."""

    def __init__(self, preset: Preset, steps: int) -> None:
        self.skipped_steps: list[int] = []
        self.skipped_guidance: list[int] = []
        self._preset, self._steps = preset, steps
        self._computed: list[tuple[int, Predictions]] = []  # the last two computed steps
        self._phase: object = None

    def predict(
        self,
        step: int,
        branches: Sequence[str],
        phase: object,
        compute: Callable[[Sequence[str]], Predictions],
    ) -> Predictions:
        """Every branch's prediction. The cache is cleared when `phase` or the set of branches changes."""
        preset = self._preset
        if preset.warmup >= 1:
            return compute(branches)
        if (phase, tuple(branches)) != self._phase:
            self._phase, self._computed = (phase, tuple(branches)), []
        ready = (
            len(self._computed) == 2 and preset.warmup * self._steps <= step < self._steps - FINAL_EXACT_STEPS
        )
        if ready and step - self._computed[-1][0] < preset.interval:
            self.skipped_steps.append(step)
            return self._extrapolate(step)
        if ready and len(branches) > 1 and step >= preset.cfg_until * self._steps:
            self.skipped_guidance.append(step)
            predictions = self._reuse_cfg_delta(compute(branches[:1])[branches[0]], branches[0])
        else:
            predictions = compute(branches)
        self._computed = [*self._computed[-1:], (step, predictions)]
        return predictions

    def skipped(self) -> dict[str, object]:
        """What was skipped, for the response's `effective`. Empty if nothing was."""
        if not (self.skipped_steps or self.skipped_guidance):
            return {}
        return {"skipped_steps": self.skipped_steps, "skipped_guidance": self.skipped_guidance}

    def save_state(self) -> tuple[Any, ...]:
        return self.skipped_steps, self.skipped_guidance, self._computed, self._phase

    def load_state(self, state: tuple[Any, ...]) -> None:
        self.skipped_steps, self.skipped_guidance, self._computed, self._phase = state

    def _extrapolate(self, step: int) -> Predictions:
        (before, older), (last, newer) = self._computed
        weight = (step - before) / (last - before)
        return {
            b: {k: older[b][k].lerp(t, weight) for k, t in tensors.items()} for b, tensors in newer.items()
        }

    def _reuse_cfg_delta(self, fresh: Tensors, computed_branch: str) -> Predictions:
        last = self._computed[-1][1]
        return {
            b: {k: fresh[k] + (t - last[computed_branch][k]) for k, t in tensors.items()}
            for b, tensors in last.items()
        }
