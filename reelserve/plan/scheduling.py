"""Simulates Ray's scheduler, to predict which GPU each process gets."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from reelserve.plan.layout import CPU, Gpu, Process


@dataclass(frozen=True)
class ColocatedGroup:
    """Processes that Ray puts on one node: a replica, or those of its ranks that must be together."""

    processes: list[Process]
    max_per_node: int | None = None  # Serve's `max_replicas_per_node`

    @property
    def share(self) -> float:
        return self.processes[0].share


def schedule_largest_first(groups: Sequence[ColocatedGroup], gpus: list[Gpu]) -> None:
    """Sets each process's `device`, in the order that wastes the least."""
    _schedule(sorted(groups, key=lambda group: (-len(group.processes), -group.share)), gpus, spread=False)


def unschedulable_in_worst_order(groups: Sequence[ColocatedGroup], gpus: list[Gpu]) -> list[Process]:
    """The processes that find no GPU if the small stages start first, on one node or on several."""
    for spread in (False, True):
        trial = sorted(copy.deepcopy(groups), key=lambda group: (group.share, len(group.processes)))
        _schedule(trial, copy.deepcopy(gpus), spread=spread)
        if stranded := [process for group in trial for process in group.processes if process.device is None]:
            return stranded
    return []


def _schedule(groups: Sequence[ColocatedGroup], gpus: list[Gpu], *, spread: bool) -> None:
    """Within a node, each process takes the fullest GPU that has room."""
    scheduled: dict[str, list[str]] = {gpu.node: [] for gpu in gpus}  # the deployments on each node
    for group in groups:
        if not group.share:
            for process in group.processes:
                process.device = CPU
            continue
        deployment, by_node = group.processes[0].deployment, dict[str, list[Gpu]]()
        for gpu in sorted(gpus, key=lambda gpu: gpu.free):
            if gpu.free >= group.share - 1e-9 and scheduled[gpu.node].count(deployment) != group.max_per_node:
                by_node.setdefault(gpu.node, []).append(gpu)
        if fitting := [free for free in by_node.values() if len(free) >= len(group.processes)]:
            scatter = spread and group.share <= 0.5
            chosen = min(
                fitting, key=lambda free: (scatter * len(scheduled[free[0].node]), free[0].free, len(free))
            )
            scheduled[chosen[0].node].append(deployment)
            for process, gpu in zip(group.processes, chosen, strict=False):
                process.device, gpu.free = gpu.name, round(gpu.free - group.share, 6)
