"""`acceleration`: skips forward passes and estimates what they would have predicted.

The schedule depends on the step count alone, so all ranks skip alike without asking each other or the GPU.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from models.tensors import Tensors

Predictions = dict[str, Tensors]
CLOSING = 2  # the last steps are computed whole: nothing after them would mend an error


@dataclass(frozen=True)
class Preset:
    careful: float  # this first share of the steps, which settles the layout, is all computed
    stride: int  # after it, one step in this many
    guided: float  # after this share only the first branch runs; the others keep their distance from it


PRESETS = {
    "exact": Preset(careful=1, stride=1, guided=1),
    "fast": Preset(careful=0.1, stride=3, guided=1),
    "fastest": Preset(careful=0.1, stride=5, guided=0.8),
}


class StepCache:
    """For one batch."""

    def __init__(self, preset: Preset, steps: int) -> None:
        self.skipped_steps: list[int] = []
        self.skipped_guidance: list[int] = []
        self._preset, self._steps = preset, steps
        self._computed: list[tuple[int, Predictions]] = []  # the last two
        self._phase: object = None

    def predict(
        self,
        step: int,
        branches: Sequence[str],
        phase: object,
        compute: Callable[[Sequence[str]], Predictions],
    ) -> Predictions:
        """Nothing is estimated across a change of `phase` or of branches."""
        preset = self._preset
        if preset.careful >= 1:
            return compute(branches)
        if (phase, tuple(branches)) != self._phase:
            self._phase, self._computed = (phase, tuple(branches)), []
        ready = len(self._computed) == 2 and preset.careful * self._steps <= step < self._steps - CLOSING
        if ready and step - self._computed[-1][0] < preset.stride:
            self.skipped_steps.append(step)
            return self._extrapolate(step)
        if ready and len(branches) > 1 and step >= preset.guided * self._steps:
            self.skipped_guidance.append(step)
            predictions = self._follow(compute(branches[:1])[branches[0]], branches[0])
        else:
            predictions = compute(branches)
        self._computed = [*self._computed[-1:], (step, predictions)]
        return predictions

    def skipped(self) -> dict[str, object]:
        """For `effective`; empty if every pass ran."""
        if not (self.skipped_steps or self.skipped_guidance):
            return {}
        return {"skipped_steps": self.skipped_steps, "skipped_guidance": self.skipped_guidance}

    def _extrapolate(self, step: int) -> Predictions:
        (before, older), (last, newer) = self._computed
        weight = (step - before) / (last - before)
        return {
            b: {k: older[b][k].lerp(t, weight) for k, t in tensors.items()} for b, tensors in newer.items()
        }

    def _follow(self, fresh: Tensors, leader: str) -> Predictions:
        last = self._computed[-1][1]
        return {
            b: {k: fresh[k] + (t - last[leader][k]) for k, t in tensors.items()}
            for b, tensors in last.items()
        }
