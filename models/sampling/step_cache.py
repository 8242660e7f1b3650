"""Step caching, for the `acceleration` field: skips forward passes and estimates their predictions.

A skipped step's prediction is extrapolated from the last two that were computed. Each computed step measures
how wrong that would have been, and this error decides how many steps are skipped next.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from models.parallel.mesh import Mesh
from models.tensors import Tensors

Predictions = dict[str, Tensors]
FIRST_EXACT_STEPS = 2  # of each phase, to extrapolate from
FINAL_EXACT_STEPS = 2  # always computed, because no later step could correct an error in them
# A gap ends on a multiple of one of these. Each divides the next, so a batch's items share their passes.
STRIDES = (3, 6, 12)
MAX_SHARE_LEFT = 0.6  # a gap over the steps left: predictions bend sharply as the noise runs out
MAX_GAP_GROWTH = 3  # an error that was measured over a short gap says little about a long one


@dataclass(frozen=True)
class Preset:
    # The relative error allowed at the first step, and from halfway on. Early steps decide the composition.
    early_tolerance: float
    late_tolerance: float
    max_gap: int  # from one computed step to the next
    max_share_done: float  # a gap over the phase's steps so far: a smooth start promises little

    def tolerance(self, progress: float) -> float:
        return self.early_tolerance * (self.late_tolerance / self.early_tolerance) ** min(1, 2 * progress)


PRESETS: dict[str, Preset | None] = {
    "exact": None,
    "fast": Preset(early_tolerance=0.15, late_tolerance=0.7, max_gap=6, max_share_done=0.5),
    "fastest": Preset(early_tolerance=0.3, late_tolerance=1.2, max_gap=12, max_share_done=1.0),
}


@dataclass
class _Item:
    """Each item of a batch skips steps of its own, so that its result does not depend on the others."""

    due: int = 0  # the next step to compute
    computed: list[tuple[int, Predictions]] = field(default_factory=list)  # the last two computed steps
    skipped_steps: list[int] = field(default_factory=list)

    def extrapolate(self, step: int) -> Predictions:
        if len(self.computed) == 1:
            return self.computed[0][1]
        (before, older), (last, newer) = self.computed
        return _lerp(older, newer, (step - before) / (last - before))


@dataclass(frozen=True)
class _Measurement:
    """An extrapolation's error at `step`. It is on the device until the step's end."""

    item: _Item
    step: int
    from_steps: list[int]
    error: torch.Tensor


class StepCache:
    """Decides, for one batch, whether each step's predictions are computed or estimated.

    After `predict`, read `errors` with the step's one wait for the GPU, and give the values to `plan`.
    """

    def __init__(self, preset: Preset | None, steps: int, items: int) -> None:
        self._preset, self._steps = preset, steps
        self._items = [_Item() for _ in range(items)]
        self._phase: object = None
        self._phase_start = 0
        self._measurements: list[_Measurement] = []

    def predict(
        self,
        step: int,
        branches: Sequence[str],
        phase: object,
        compute: Callable[[Sequence[str]], Predictions],
    ) -> Predictions:
        """Every branch's prediction. The cache is cleared when `phase` or the set of branches changes."""
        if self._preset is None:
            return compute(branches)
        if (phase, tuple(branches)) != self._phase:
            self._phase, self._phase_start = (phase, tuple(branches)), step
            self._items = [_Item(skipped_steps=item.skipped_steps) for item in self._items]
        fresh = compute(branches) if any(item.due <= step for item in self._items) else {}
        rows = []
        for index, item in enumerate(self._items):
            if item.due <= step:
                rows.append(self._accept(item, step, _copy_of_item(fresh, index)))
            else:
                item.skipped_steps.append(step)
                rows.append(item.extrapolate(step))
        return {b: {k: torch.cat([row[b][k] for row in rows]) for k in rows[0][b]} for b in branches}

    def errors(self, mesh: Mesh) -> torch.Tensor | None:
        """What this step measured, on the device. Every rank must call it."""
        if not self._measurements:
            return None
        errors = torch.stack([each.error for each in self._measurements])
        # Ranks may round differently, and one that alone computed a step would hang, so all use rank 0's.
        for axis in mesh.axes:
            dist.broadcast(errors, group=axis.group, group_src=0)
        return errors

    def plan(self, errors: Sequence[float]) -> None:
        """Chooses the next step to compute, for each item that this step measured."""
        measurements, self._measurements = self._measurements, []
        for each, error in zip(measurements, errors, strict=True):
            each.item.due = self._next_step(each.step, each.from_steps, error)

    def skipped(self, item: int | None = None) -> dict[str, object]:
        """For `effective`: the steps that this item skipped, or else that all did. Empty if none."""
        items = self._items if item is None else [self._items[item]]
        steps = sorted(set.intersection(*(set(each.skipped_steps) for each in items)))
        # Programs written for release 0.1 read `skipped_guidance` too.
        return {"skipped_steps": steps, "skipped_guidance": []} if steps else {}

    def save_state(self) -> dict[str, Any]:
        items = [(item.due, item.computed, item.skipped_steps) for item in self._items]
        return {"items": items, "phase": self._phase, "phase_start": self._phase_start}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """An exact run needs nothing from `state`, so it also goes on from one of an older format."""
        if self._preset is not None:
            self._items = [_Item(*saved) for _, saved in zip(self._items, state["items"], strict=True)]
            self._phase, self._phase_start = state["phase"], state["phase_start"]

    def _accept(self, item: _Item, step: int, fresh: Predictions) -> Predictions:
        """Stores a computed prediction, and returns it with a correction for the steps just skipped."""
        stored = corrected = fresh
        if item.computed:
            guess, from_steps = item.extrapolate(step), [earlier for earlier, _ in item.computed]
            self._measurements.append(_Measurement(item, step, from_steps, _relative_error(guess, fresh)))
            if skipped := step - from_steps[-1] - 1:
                # The skipped steps' errors grew evenly up to this one, so they sum to `missed` times it.
                missed = skipped / 2
                # The model itself undoes this share of an error in its input, and all of it at the end.
                undone = 1 / max(1, self._steps - 1 - step)
                stored = _lerp(guess, fresh, 1 / (1 + undone * missed))
                corrected = _lerp(guess, stored, 1 + missed)
        item.computed = [*item.computed[-1:], (step, stored)]
        return corrected

    def _next_step(self, step: int, from_steps: Sequence[int], error: float) -> int:
        """The furthest step at which the extrapolation should still be within the tolerance."""
        preset, last = self._preset, from_steps[-1]
        assert preset is not None
        if error > preset.late_tolerance:  # the line explains nothing, so its curvature means nothing
            return step + 1
        if len(from_steps) == 1:  # only the change in one step is known, so take it for a steady rotation
            curvature = error**2 / 2
        else:  # a line through two steps misses a third by the curvature times its distance from each
            curvature = error / ((step - last) * (step - from_steps[0]))
        since_origin = step - (self._phase_start + FIRST_EXACT_STEPS - 1)
        to_final = self._steps - FINAL_EXACT_STEPS - step
        room = min(preset.max_share_done * (step - self._phase_start), MAX_SHARE_LEFT * (self._steps - step))
        longest = min(preset.max_gap, max(STRIDES[0], room), MAX_GAP_GROWTH * (step - last), to_final)
        gaps = [stride - since_origin % stride for stride in STRIDES] + [to_final]
        tolerance = preset.tolerance(step / self._steps)
        allowed = [g for g in gaps if 1 < g <= longest and curvature * g * (g + step - last) <= tolerance]
        return step + max(allowed, default=1)


def _copy_of_item(predictions: Predictions, index: int) -> Predictions:
    """A view would keep the whole batch alive, and a CUDA graph writes over its last output."""
    return {b: {k: t[index : index + 1].clone() for k, t in each.items()} for b, each in predictions.items()}


def _lerp(start: Predictions, end: Predictions, weight: float) -> Predictions:
    return {b: {k: start[b][k].lerp(t, weight) for k, t in each.items()} for b, each in end.items()}


def _relative_error(guess: Predictions, true: Predictions) -> torch.Tensor:
    """The L2 error over all branches. Video and sound are measured apart, and the worse one counts."""
    errors = []
    for name in next(iter(true.values())):
        wanted, got = (torch.cat([each[b][name] for b in true]).float() for each in (true, guess))
        errors.append((got - wanted).norm() / wanted.norm().clamp(min=torch.finfo(torch.float32).tiny))
    return torch.stack(errors).max()
