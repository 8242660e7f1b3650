"""Works out which stages share a GPU, and spreads the small ones over a node's GPUs by their memory.

Ray packs fractional shares onto one GPU, and which ranks they meet there depends on who starts first. So a
small stage is moved along by an offset, and memory is planned for the worst company that it can have.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from deployments.planning.hardware import Node, smallest_gpu_bytes
from models.memory.fit import Demand, MemoryPlan, usable_bytes

MOST_TO_COMBINE = 11  # with more small stages than this, they are planned as if all could meet


@dataclass(frozen=True)
class StageOnGpu:
    """One replica of a stage on a GPU. A denoiser's ranks are alike, so one stands for all."""

    demand: Demand
    share: float
    auto: bool  # whether we chose the share
    ranks: int = 1
    offset: int = 0

    @property
    def small(self) -> bool:
        return self.share <= 0.5

    @property
    def peak(self) -> int:
        return self.demand.memory.peak(self.demand.spec)


def spread(occupants: Sequence[StageOnGpu], nodes: Sequence[Node] | None) -> list[StageOnGpu]:
    """Gives each small stage, the largest first, the offset of the GPU that holds the least so far."""
    small, large = [o for o in occupants if o.small], [o for o in occupants if not o.small]
    ranks = sum(o.ranks for o in large if o.demand.stage == "denoiser")
    gpus = ranks if nodes is None else min((node.gpus for node in nodes if node.gpus), default=0)
    beside_rank = [o for o in large if _within_one_gpu([o, *small])]
    if gpus < 2 or not small or not _packed_on_one_gpu(small, large):
        return list(occupants)
    if not beside_rank and _fit_side_by_side(small, smallest_gpu_bytes(nodes)):
        return list(occupants)  # they have a GPU of their own, where they take no time from a rank

    # Shares that the user gave are kept to Ray's GPU, unless every GPU has one of our ranks anyway.
    everywhere = bool(beside_rank) and ranks >= gpus
    movable = [o for o in small if o.demand.stage != "denoiser" and (o.auto or everywhere)]
    placed = [o for o in occupants if o not in movable]
    loads = [max((o.peak for o in large), default=0)] * gpus
    loads[0] = max((o.peak for o in beside_rank), default=0) + sum(o.peak for o in placed if o.small)
    for occupant in sorted(movable, key=lambda o: -o.peak):
        # Replicas that share a decode work at the same moment, so they gain most from being apart.
        twins = [o.offset for o in placed if o.demand.name == occupant.demand.name]
        offset = min(range(gpus), key=lambda each: (twins.count(each), loads[each]))
        loads[offset] += occupant.peak
        placed.append(replace(occupant, offset=offset))
    return placed


def memory_plan(occupants: Sequence[StageOnGpu], *, spare_host: bool = False) -> MemoryPlan:
    """With every set of stages that the shares and offsets allow on one GPU."""
    large = [o for o in occupants if not o.small]
    gpus = [[o] for o in large]
    for offset in {o.offset for o in occupants if o.small}:
        small = [o for o in occupants if o.small and o.offset == offset]
        for host in ([], *([o] for o in large)):
            # A stage that has moved holds no share of the GPU that it is on, so nothing keeps it out.
            gpus += [[*host, *company] for company in ([small] if offset else _fullest_sets(host, small))]
    distinct = {tuple(sorted(o.demand.name for o in gpu)): [o.demand for o in gpu] for gpu in gpus}
    return MemoryPlan(list(distinct.values()), spare_host)


def _fullest_sets(host: Sequence[StageOnGpu], small: Sequence[StageOnGpu]) -> list[list[StageOnGpu]]:
    """The sets of small stages that Ray may put beside `host`, each with no room for one more."""
    small = [o for o in small if _within_one_gpu([*host, o])]
    if len(small) > MOST_TO_COMBINE or _within_one_gpu([*host, *small]):
        return [small] if small else []
    sets = []
    for taken in itertools.product((True, False), repeat=len(small)):
        inside = list(itertools.compress(small, taken))
        outside = (o for o, is_taken in zip(small, taken, strict=True) if not is_taken)
        if _within_one_gpu([*host, *inside]) and not any(
            _within_one_gpu([*host, *inside, o]) for o in outside
        ):
            sets.append(inside)
    return sets


def _within_one_gpu(occupants: Sequence[StageOnGpu]) -> bool:
    return sum(o.share for o in occupants) <= 1 + 1e-9


def _packed_on_one_gpu(small: Sequence[StageOnGpu], large: Sequence[StageOnGpu]) -> bool:
    """Whether Ray puts all small stages together in any order, so that offsets count from one GPU."""
    hosts = [o for o in large if any(_within_one_gpu([o, each]) for each in small)]
    return _within_one_gpu(small) and all(_within_one_gpu([host, *small]) for host in hosts)


def _fit_side_by_side(occupants: Sequence[StageOnGpu], gpu_bytes: int | None) -> bool:
    return not gpu_bytes or sum(o.peak for o in occupants) <= usable_bytes(gpu_bytes, len(occupants))
