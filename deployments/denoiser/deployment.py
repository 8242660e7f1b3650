"""The Denoiser deployment: a torch-free coordinator that takes its ranks through each step together."""

import asyncio
import enum
import gc
import math
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

from ray import serve

from deployments.denoiser.rank import RankLocation
from deployments.denoiser.rank_group import RankGroup, RankGroupLost
from deployments.planning.stage_setup import StageSetup
from deployments.runtime.detached import detached
from deployments.runtime.worker import STAGE_OPTIONS
from models.families.protocol import Family
from models.spec import Spec
from models.wire import Denoised, EncodedPictures, EncodedText, Step, Trace


@dataclass(frozen=True)
class Finished:
    latents: Any  # a reference, so that they reach the VAE without visiting the ingress
    report: Denoised


class RunState(enum.Enum):
    WAITING = enum.auto()  # behind another request in this replica
    STARTED = enum.auto()


PREVIEW_EVERY_S = 0.25
Events = asyncio.Queue[RunState | Step | Finished | Exception]


@serve.deployment(**STAGE_OPTIONS)
class Denoiser:
    async def __init__(  # type: ignore[misc]
        self, family: Family, setup: StageSetup, cfg: int, sequence: int
    ) -> None:
        self._turn = asyncio.Lock()
        self._runs: set[asyncio.Task[None]] = set()
        self._group = RankGroup()
        await self._group.load(family, setup, cfg, sequence)
        gc.freeze()  # so that no collection holds up a step for long

    async def check_health(self) -> None:
        if self._group.lost:
            raise RankGroupLost(self._group.lost)

    async def sites(self) -> list[RankLocation]:
        """Where each rank runs."""
        return self._group.sites

    async def denoise(
        self, specs: list[Spec], text: EncodedText, pictures: EncodedPictures | None, previews: bool = False
    ) -> AsyncIterator[RunState | Step | Finished]:
        events: Events = asyncio.Queue()
        gone = asyncio.Event()
        if self._runs or self._group.lost:
            events.put_nowait(RunState.WAITING)
        # Detached, so that a cancel lands between steps. Inside one, a rank that had begun would wait
        # for ever for the others.
        batch = specs, text, pictures
        run = asyncio.create_task(self._run(batch, previews, events, gone), context=detached())
        self._runs.add(run)
        run.add_done_callback(self._runs.discard)
        try:
            while isinstance(event := await events.get(), RunState | Step):
                yield event
            if isinstance(event, Exception):
                raise event
            yield event
        finally:
            gone.set()

    async def _run(self, batch: tuple[Any, ...], previews: bool, events: Events, gone: asyncio.Event) -> None:
        async with self._turn:
            if gone.is_set():
                return
            if self._group.lost:
                return events.put_nowait(RankGroupLost(self._group.lost))
            events.put_nowait(RunState.STARTED)
            previewed = -math.inf
            try:
                steps = (await self._group.call("start", *batch))[0]
                while steps and not gone.is_set():
                    preview = previews and (steps == 1 or time.monotonic() - previewed > PREVIEW_EVERY_S)
                    previewed = time.monotonic() if preview else previewed
                    step = (await self._group.call("step", preview))[0]
                    events.put_nowait(step)
                    steps = step.total - step.index - 1
                if not gone.is_set():
                    return events.put_nowait(await self._finish())
            except Exception as error:
                events.put_nowait(error)
            if not self._group.lost:
                await asyncio.gather(self._group.call("abandon"), return_exceptions=True)

    async def _finish(self) -> Finished:
        calls = [rank.finish.remote() for rank in self._group.ranks]
        reports = await self._group.results(report for _, report in calls)
        peak = max(report.trace.peak_memory_mb["denoiser"] for report in reports)
        trace = reports[0].trace | Trace(peak_memory_mb={"denoiser": peak})
        return Finished(calls[0][0], replace(reports[0], trace=trace))
