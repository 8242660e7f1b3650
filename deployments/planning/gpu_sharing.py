"""Works out which stages may share a GPU, and spreads the small ones over a node's GPUs by their memory.

A small stage asks for at most half a GPU. Ray packs all of them onto one GPU, so each is given an offset
and uses the GPU that many places further on. Which rank it meets there depends on the order of start-up,
so memory is planned for every combination.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from deployments.planning.hardware import Node, smallest_gpu_bytes
from models.memory.plan import MemoryDemand, MemoryPlan, usable_bytes

MAX_SMALL_STAGES = 11  # beyond this, combinations are too many, so plan as if all share one GPU


@dataclass(frozen=True)
class StageOnGpu:
    """One replica of a stage on a GPU. A denoiser's ranks are alike, so one stands for all."""

    demand: MemoryDemand
    share: float
    auto: bool  # whether `auto` chose the share
    ranks: int = 1
    offset: int = 0

    @property
    def small(self) -> bool:
        return self.share <= 0.5

    @property
    def peak(self) -> int:
        return self.demand.memory.peak(self.demand.spec)


def spread(gpu_stages: Sequence[StageOnGpu], nodes: Sequence[Node] | None) -> list[StageOnGpu]:
    """Gives each small stage, the largest first, the offset of the GPU that holds the least so far."""
    small, large = [s for s in gpu_stages if s.small], [s for s in gpu_stages if not s.small]
    ranks = sum(s.ranks for s in large if s.demand.stage == "denoiser")
    gpus = ranks if nodes is None else min((node.gpus for node in nodes if node.gpus), default=0)
    beside_rank = [s for s in large if _within_one_gpu([s, *small])]
    if gpus < 2 or not small or not _packed_on_one_gpu(small, large):
        return list(gpu_stages)
    if not beside_rank and _fit_side_by_side(small, smallest_gpu_bytes(nodes)):
        return list(gpu_stages)  # they have a GPU of their own, where they take no time from a rank

    # A stage whose share the user set stays on the GPU that Ray gave it, unless our ranks use every GPU.
    everywhere = bool(beside_rank) and ranks >= gpus
    movable = [s for s in small if s.demand.stage != "denoiser" and (s.auto or everywhere)]
    placed = [s for s in gpu_stages if s not in movable]
    loads = [max((s.peak for s in large), default=0)] * gpus
    loads[0] = max((s.peak for s in beside_rank), default=0) + sum(s.peak for s in placed if s.small)
    for gpu_stage in sorted(movable, key=lambda s: -s.peak):
        # Replicas that share a decode work at the same moment, so they gain most from being apart.
        siblings = [s.offset for s in placed if s.demand.name == gpu_stage.demand.name]
        offset = min(range(gpus), key=lambda each: (siblings.count(each), loads[each]))
        loads[offset] += gpu_stage.peak
        placed.append(replace(gpu_stage, offset=offset))
    return placed


def memory_plan(gpu_stages: Sequence[StageOnGpu], *, spare_host: bool = False) -> MemoryPlan:
    """A plan that covers every set of stages that the shares and offsets allow on one GPU."""
    large = [s for s in gpu_stages if not s.small]
    gpus = [[s] for s in large]
    for offset in {s.offset for s in gpu_stages if s.small}:
        small = [s for s in gpu_stages if s.small and s.offset == offset]
        for beside in ([], *([s] for s in large)):
            # A stage that has moved holds no share of the GPU that it is on, so Ray cannot keep it off.
            gpus += [[*beside, *others] for others in ([small] if offset else _fullest_sets(beside, small))]
    distinct = {tuple(sorted(s.demand.name for s in gpu)): [s.demand for s in gpu] for gpu in gpus}
    return MemoryPlan(list(distinct.values()), spare_host)


def _fullest_sets(beside: Sequence[StageOnGpu], small: Sequence[StageOnGpu]) -> list[list[StageOnGpu]]:
    """The sets of small stages that Ray may put beside `beside`, each with no room for one more."""
    small = [s for s in small if _within_one_gpu([*beside, s])]
    if len(small) > MAX_SMALL_STAGES or _within_one_gpu([*beside, *small]):
        return [small] if small else []
    sets = []
    for taken in itertools.product((True, False), repeat=len(small)):
        inside = list(itertools.compress(small, taken))
        outside = (s for s, is_taken in zip(small, taken, strict=True) if not is_taken)
        if _within_one_gpu([*beside, *inside]) and not any(
            _within_one_gpu([*beside, *inside, s]) for s in outside
        ):
            sets.append(inside)
    return sets


def _within_one_gpu(gpu_stages: Sequence[StageOnGpu]) -> bool:
    return sum(s.share for s in gpu_stages) <= 1 + 1e-9


def _packed_on_one_gpu(small: Sequence[StageOnGpu], large: Sequence[StageOnGpu]) -> bool:
    """Whether Ray puts all small stages together in any order, so that offsets count from one GPU."""
    with_room = [s for s in large if any(_within_one_gpu([s, each]) for each in small)]
    return _within_one_gpu(small) and all(_within_one_gpu([each, *small]) for each in with_room)


def _fit_side_by_side(gpu_stages: Sequence[StageOnGpu], gpu_bytes: int | None) -> bool:
    return not gpu_bytes or sum(s.peak for s in gpu_stages) <= usable_bytes(gpu_bytes, len(gpu_stages))
