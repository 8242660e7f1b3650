"""A denoiser replica's ranks, which start, work and die together."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deployments.denoiser.bundles import rank_slots
from deployments.denoiser.rank_actor import RankActor, RankConfig, RankLocation
from deployments.planning.placement import split_warning
from deployments.planning.sharding import as_placed
from deployments.planning.stage_setup import StageSetup
from deployments.runtime.errors import RankGroupLost
from models.errors import GenerationError, Refused
from models.families.protocol import Family
from models.parallel.layout import ParallelLayout

logger = logging.getLogger("ray.serve")

# When one rank fails, how long the others get to fail alike before they count as stuck in a collective.
GRACE_S = 3
HEARTBEAT_S, HEARTBEAT_TIMEOUT_S = 1, 20


class RankGroup:
    def __init__(self) -> None:
        """Starts the ranks in this replica's placement group."""
        group = ray.util.get_current_placement_group()
        self.ranks = [
            RankActor.options(  # type: ignore[attr-defined]
                num_cpus=slot.cpus,
                num_gpus=slot.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, slot.bundle),
            ).remote()
            for slot in rank_slots(group.bundle_specs)
        ]
        self.locations: list[RankLocation] = []
        self.lost: str | None = None

    async def load(self, family: Family, setup: StageSetup, layout: ParallelLayout) -> None:
        locations = await asyncio.gather(*(rank.location.remote() for rank in self.ranks))
        # The ranks that exchange the most are consecutive, so sorting by node keeps them on one node.
        order = sorted(range(len(locations)), key=lambda i: (locations[i].node, locations[i].gpu))
        self.ranks, self.locations = [self.ranks[i] for i in order], [locations[i] for i in order]
        rendezvous = await self.ranks[0].open_rendezvous.remote() if len(self.ranks) > 1 else None
        by_node = list(Counter(at.node for at in self.locations).values())
        if warning := split_warning(layout, by_node):
            logger.warning(warning)
        layout = as_placed(layout, by_node)
        loads = []
        for index, (rank, at) in enumerate(zip(self.ranks, self.locations, strict=True)):
            gpus = [other.gpu for other in self.locations if other.node == at.node and other.gpu is not None]
            config = RankConfig(index, layout, rendezvous, gpus)
            loads.append(rank.load.remote(family, setup, config))
            logger.info("Rank %d is process %d on node %s, GPU %s", index, at.pid, at.node[:8], at.gpu)
        try:
            await asyncio.gather(*loads)
        except RayTaskError as error:
            for rank in self.ranks:  # the others may be waiting for it in a collective
                ray.kill(rank)
            raise error.cause from None
        self._watcher = asyncio.create_task(self._watch())

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        return await self._results(getattr(rank, method).remote(*arguments) for rank in self.ranks)

    async def _results(self, references: Iterable[Any]) -> list[Any]:
        """Every rank's result. If the ranks fall out of step, the group is replaced."""
        calls = [asyncio.ensure_future(reference) for reference in references]
        done, pending = await asyncio.wait(calls, return_when=asyncio.FIRST_EXCEPTION)
        first = next((error for call in done if (error := call.exception())), None)
        if first is None:
            return [call.result() for call in calls]
        cause = first.cause if isinstance(first, RayTaskError) else None
        if cause is not None and pending:
            await asyncio.wait(pending, timeout=GRACE_S)
        errors = [call.exception() if call.done() else None for call in calls]
        if not all(isinstance(e, RayTaskError) and type(e.cause) is type(cause) for e in errors):
            self._kill_replica(f"a rank failed: {cause}" if cause else "a rank died")
            if not isinstance(cause, GenerationError | Refused):
                raise RankGroupLost(self.lost)
        assert cause is not None
        raise cause

    async def _watch(self) -> None:
        """Finds a rank that dies while idle, or freezes, long before a collective would time out."""
        deaths = asyncio.gather(*(rank.wait_forever.remote() for rank in self.ranks))
        while not self.lost:
            try:
                if (await asyncio.wait([deaths], timeout=HEARTBEAT_S))[0]:
                    deaths.result()
                async with asyncio.timeout(HEARTBEAT_TIMEOUT_S):
                    await asyncio.gather(*(rank.location.remote() for rank in self.ranks))
            except TimeoutError:
                self._kill_replica(f"a rank did not answer for {HEARTBEAT_TIMEOUT_S} s")
            except RayError:
                self._kill_replica("a rank died")

    def _kill_replica(self, reason: str) -> None:
        if self.lost:
            return
        self.lost = reason
        logger.error("Replacing this denoiser replica because %s", reason)
        for rank in self.ranks:
            ray.kill(rank)
        # A failed health check alone would leave requests coming here for many seconds.
        # The delay lets the current request's error get out.
        asyncio.get_running_loop().call_later(0.3, os._exit, 1)
