"""Picks the run that takes the next step on one replica. It has no clock, so a simulation can drive it.

1. Priority: only runs of the highest priority present are considered.
2. Fair shares: of those, only the runs of tenants that have not had more than their share of the time.
3. Short before long: of those, the one with the least work left. A tenant's equal runs go oldest first.

Ageing overrides all three: the oldest run gets at least `AGEING_SHARE` of the time, so none starves.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from deployments.scheduling.ticket import PRIORITIES, Priority, Ticket

QUANTUM_S = 1  # how far a tenant may get ahead of its share. Without it, tenants would swap at every step
AGEING_SHARE = 0.1

Flow = tuple[Priority, str]  # a tenant's runs of one priority


@dataclass(eq=False)
class Run:
    """One batch's work at one stage."""

    ticket: Ticket
    steps: int
    step_cost: float  # comparable with that of the stage's other runs
    steps_done: int = 0
    step_s: float = 0  # how long its last step took; 0 before the first

    @property
    def work_left(self) -> float:
        return (self.steps - self.steps_done) * self.step_cost

    @property
    def flow(self) -> Flow:
        return self.ticket.priority, self.ticket.tenant


AnyRun = TypeVar("AnyRun", bound=Run)


class Policy(Generic[AnyRun]):
    def __init__(self) -> None:
        self.runs: list[AnyRun] = []  # oldest first
        self._used: dict[Flow, float] = {}  # seconds of the stage, divided by the tenant's weight
        self._owed_s = 0.0  # to the oldest run, for being passed over
        self._repaying = False

    def add(self, run: AnyRun) -> None:
        """A tenant that was idle starts level with the others: it cannot save up time."""
        rivals = {other.flow for other in self.runs if other.ticket.priority == run.ticket.priority}
        level = min((self._used[flow] for flow in rivals), default=0)
        for flow in [flow for flow in self._used if flow[0] == run.ticket.priority and flow not in rivals]:
            if not rivals or self._used[flow] <= level:
                del self._used[flow]
        self._used.setdefault(run.flow, level)
        self._set_runs(sorted([*self.runs, run], key=lambda each: each.ticket.arrived))

    def remove(self, run: AnyRun) -> None:
        self._set_runs([other for other in self.runs if other is not run])

    def charge(self, run: AnyRun, seconds: float) -> None:
        """Records that `run` has had the stage for this long."""
        self._used[run.flow] += seconds / run.ticket.weight
        oldest = self.runs[0]
        if run is not oldest:
            self._owed_s += seconds * AGEING_SHARE / (1 - AGEING_SHARE)
            # Repaying less than a whole step would take more from the others than the share.
            self._repaying = self._owed_s >= max(QUANTUM_S, oldest.step_s)
        elif self._repaying:
            self._owed_s -= seconds
            self._repaying = self._owed_s > 0
        else:
            self._owed_s = max(0, self._owed_s - seconds)

    def pick(self, candidates: Sequence[AnyRun] | None = None) -> AnyRun:
        """`candidates` are those of `runs` that may go next, in the same order; by default all."""
        runs = self.runs if candidates is None else candidates
        if self._repaying and runs[0] is self.runs[0]:
            return runs[0]
        priority = max((run.ticket.priority for run in runs), key=PRIORITIES.index)
        runs = [run for run in runs if run.ticket.priority == priority]
        level = min(self._used[run.flow] for run in runs)
        oldest_of_equals: dict[tuple[str, int, float], AnyRun] = {}
        for run in runs:
            if (self._used[run.flow] - level) * run.ticket.weight <= QUANTUM_S:
                oldest_of_equals.setdefault((run.ticket.tenant, run.steps, run.step_cost), run)
        return min(oldest_of_equals.values(), key=lambda run: run.work_left)

    def _set_runs(self, runs: list[AnyRun]) -> None:
        if runs[:1] != self.runs[:1]:
            self._owed_s, self._repaying = 0, False
        self.runs = runs
