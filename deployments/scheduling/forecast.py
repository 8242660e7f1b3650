"""Predicts the order in which jobs will finish, and when, for `queue_position` and `eta_s`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Literal

from deployments.scheduling.policy import Run
from deployments.scheduling.ticket import PRIORITIES

_SMOOTHING = 0.2  # the weight of a new measurement against the earlier ones
_MAX_SIZES = 64


class StageTimes:
    """How long one model's steps and decodes have lately taken, by their `latent_volume`."""

    def __init__(self) -> None:
        self._seconds: dict[str, dict[int, float]] = defaultdict(dict)

    def record(self, work: Literal["step", "decode"], volume: int, seconds: float) -> None:
        known = self._seconds[work]
        before = known.pop(volume, seconds)
        known[volume] = before + _SMOOTHING * (seconds - before)
        if len(known) > _MAX_SIZES:
            del known[next(iter(known))]

    def estimate(self, work: Literal["step", "decode"], volume: int) -> float | None:
        """Scaled from the nearest size that has run. None before any has."""
        if not (known := self._seconds[work]):
            return None
        nearest = min(known, key=lambda other: max(other / volume, volume / other))
        return known[nearest] * volume / nearest


def finish_times(runs: Sequence[Run], seconds_left: Callable[[Run], float]) -> dict[Run, float]:
    """When each run would end on one replica, if no more arrived. Ageing is left out.

    It treats fair shares as exact: tenants of one priority advance side by side, at their weights.
    """
    ends, higher_priorities_s = {}, 0.0
    for priority in reversed(PRIORITIES):
        ranked = sorted(
            (run for run in runs if run.ticket.priority == priority),
            key=lambda run: (run.ticket.tenant, run.work_left, run.ticket.arrived),
        )
        served_until, tenants = {}, []  # in seconds for each unit of weight
        for _, own in groupby(ranked, key=lambda run: run.ticket.tenant):
            total_s = 0.0
            for run in own:
                total_s += seconds_left(run)
                served_until[run] = total_s / run.ticket.weight
            tenants.append((total_s, run.ticket.weight))
        for run, until in served_until.items():
            ends[run] = higher_priorities_s + sum(min(total, weight * until) for total, weight in tenants)
        higher_priorities_s += sum(total for total, _ in tenants)
    return ends
