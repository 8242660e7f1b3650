"""The bundles of a denoiser replica's placement group. Ray keeps each bundle on one node."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from deployments.planning.placement import CPU_SHARE, Placement


class RankSlot(NamedTuple):
    bundle: int  # its index
    cpus: float
    gpus: float


def replica_bundles(placement: Placement, ranks: int) -> list[dict[str, float]]:
    """The first is the coordinator's."""
    together = placement.ranks_per_bundle
    gpus = {"GPU": placement.denoiser * together} if placement.denoiser else {}
    return [{"CPU": CPU_SHARE}, *[{"CPU": round(CPU_SHARE * together, 4)} | gpus] * (ranks // together)]


def rank_slots(bundles: Sequence[Mapping[str, float]]) -> list[RankSlot]:
    """Where each rank runs. A bundle of several GPUs has a rank for each."""
    slots = []
    for index, bundle in enumerate(bundles[1:], 1):
        gpus = bundle.get("GPU", 0)
        ranks = max(1, int(gpus))
        slots += [RankSlot(index, round(bundle["CPU"] / ranks, 4), gpus / ranks)] * ranks
    return slots
