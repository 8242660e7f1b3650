"""Runs the denoising loop: one batch at a time, with all ranks taking each step together."""

import asyncio
import contextvars
import enum
import math
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from deployments.runtime.errors import RankGroupLost
from models.spec import Spec
from models.wire import Denoised, EncodedPictures, EncodedText, Step, Trace

PREVIEW_EVERY_S = 0.25


class RunState(enum.Enum):
    WAITING = enum.auto()  # queued behind another batch in this replica
    STARTED = enum.auto()


@dataclass(frozen=True)
class Finished:
    latents: Any  # on Ray an object reference, so that they reach the VAE without passing the ingress
    report: Denoised


Events = asyncio.Queue[RunState | Step | Finished | Exception]


class Ranks(Protocol):
    """A group of Ray actors, or a single rank in this process."""

    lost: str | None  # why the group can no longer work

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of `Rank` on every rank, and returns the results in rank order."""

    async def finish(self) -> tuple[Any, list[Denoised]]:
        """The first rank's latents, and every rank's report."""


class Coordinator:
    """It never imports torch."""

    def __init__(self, ranks: Ranks, detached_context: Callable[[], contextvars.Context]) -> None:
        self._ranks, self._detached_context = ranks, detached_context
        self._one_at_a_time = asyncio.Lock()
        self._runs: set[asyncio.Task[None]] = set()

    async def check_health(self) -> None:
        if self._ranks.lost:
            raise RankGroupLost(self._ranks.lost)

    async def close(self) -> None:
        """Waits for the runs whose callers have left to finish their current step."""
        await asyncio.gather(*self._runs)

    async def denoise(
        self, specs: list[Spec], text: EncodedText, pictures: EncodedPictures | None, previews: bool = False
    ) -> AsyncIterator[RunState | Step | Finished]:
        """Yields the run's state, then each step, and `Finished` last."""
        events: Events = asyncio.Queue()
        caller_left = asyncio.Event()
        if self._runs or self._ranks.lost:
            events.put_nowait(RunState.WAITING)
        # The loop is a separate task, so a cancel takes effect only between steps. In the middle of one,
        # a rank that had entered a collective would wait forever for the others.
        loop = self._run((specs, text, pictures), previews, events, caller_left)
        run = asyncio.create_task(loop, context=self._detached_context())
        self._runs.add(run)
        run.add_done_callback(self._runs.discard)
        try:
            while isinstance(event := await events.get(), RunState | Step):
                yield event
            if isinstance(event, Exception):
                raise event
            yield event
        finally:
            caller_left.set()

    async def _run(
        self, batch: tuple[Any, ...], previews: bool, events: Events, caller_left: asyncio.Event
    ) -> None:
        async with self._one_at_a_time:
            if caller_left.is_set():
                return
            if self._ranks.lost:
                return events.put_nowait(RankGroupLost(self._ranks.lost))
            events.put_nowait(RunState.STARTED)
            previewed_at = -math.inf
            try:
                await self._read_loras(batch[0][0])
                steps_left = (await self._ranks.call("start", *batch))[0]
                while steps_left and not caller_left.is_set():
                    due = time.monotonic() - previewed_at > PREVIEW_EVERY_S
                    if preview := previews and (due or steps_left == 1):
                        previewed_at = time.monotonic()
                    step = (await self._ranks.call("step", preview))[0]
                    events.put_nowait(step)
                    steps_left = step.total - step.index - 1
                if not caller_left.is_set():
                    return events.put_nowait(await self._finish())
            except Exception as error:
                events.put_nowait(error)
            if not self._ranks.lost:
                await asyncio.gather(self._ranks.call("abandon"), return_exceptions=True)

    async def _read_loras(self, spec: Spec) -> None:
        """No rank starts until every rank holds the very bytes that the request names."""
        if spec.lora_files:
            for refusal in filter(None, await self._ranks.call("read_loras", spec)):
                raise refusal

    async def _finish(self) -> Finished:
        latents, reports = await self._ranks.finish()
        peak = max(report.trace.peak_memory_mb["denoiser"] for report in reports)
        trace = reports[0].trace | Trace(peak_memory_mb={"denoiser": peak})
        return Finished(latents, replace(reports[0], trace=trace))
