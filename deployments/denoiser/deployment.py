"""The Denoiser deployment on Serve: a coordinator whose ranks are Ray actors."""

import gc

from deployments.denoiser.coordinator import Coordinator
from deployments.denoiser.rank_actor import RankLocation
from deployments.denoiser.rank_group import RankGroup
from deployments.planning.stage_setup import StageSetup
from deployments.runtime.ray_private import detached_context
from models.families.protocol import Family
from models.parallel.layout import ParallelLayout


class Denoiser(Coordinator):
    async def __init__(  # type: ignore[misc]
        self, family: Family, setup: StageSetup, layout: ParallelLayout
    ) -> None:
        self._group = RankGroup()
        super().__init__(self._group, detached_context, setup.paused_bytes)
        await self._group.load(family, setup, layout)
        gc.freeze()  # keeps collections short, so that none delays a step

    async def sites(self) -> list[RankLocation]:
        """The node, GPU and process of each rank."""
        return self._group.locations
