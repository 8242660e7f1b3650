"""Runs the denoising loop. All ranks take each step together, for the run that the scheduler picks.

A run is paused by saving its state to host memory and dropping it from the ranks, so it holds no GPU memory.
"""

import asyncio
import contextvars
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from deployments.denoiser.run import DenoiseRun, Event, RunOptions, within_paused_limit
from deployments.runtime.errors import RankGroupLost
from deployments.scheduling.events import Finished, Running, Waiting
from deployments.scheduling.scheduler import Scheduler
from models.spec import Spec
from models.wire import Denoised, EncodedPictures, EncodedText, Latents, SavedRun, Trace


class Ranks(Protocol):
    """A group of Ray actors, or a single rank in this process."""

    lost: str | None  # why the group can no longer work

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        """Calls a method of `Rank` on every rank, and returns the results in rank order."""


class Coordinator:
    """It never imports torch. `paused_bytes` limits the state of paused runs; with 0, no run is paused."""

    def __init__(
        self, ranks: Ranks, detached_context: Callable[[], contextvars.Context], paused_bytes: int
    ) -> None:
        self._ranks, self._detached_context, self._pauses = ranks, detached_context, paused_bytes > 0
        self._scheduler: Scheduler[DenoiseRun] = (
            Scheduler(partial(within_paused_limit, limit=paused_bytes)) if self._pauses else Scheduler()
        )
        self._replica = secrets.token_hex(8)
        self._tasks: set[asyncio.Task[None]] = set()

    async def check_health(self) -> None:
        if self._ranks.lost:
            raise RankGroupLost(self._ranks.lost)

    async def close(self) -> None:
        """Waits for the run whose caller has left to finish its current step."""
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def denoise(
        self,
        specs: list[Spec],
        text: EncodedText,
        pictures: EncodedPictures | None,
        options: RunOptions,
        saved: SavedRun | None = None,
    ) -> AsyncIterator[Event]:
        """Yields the run's events, with `Finished` last. It goes on from `saved`, if that is given."""
        run = DenoiseRun(specs, text, pictures, options, saved)
        # The loop is a separate task, so a cancel takes effect only between steps. In the middle of one,
        # a rank that had entered a collective would wait forever for the others.
        task = asyncio.create_task(self._run(run), context=self._detached_context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            while not isinstance(event := await run.events.get(), Finished | Exception):
                yield event
            if isinstance(event, Exception):
                raise event
            yield event
        finally:
            run.caller_left = True
            if self._scheduler.holder is not run:
                task.cancel()

    async def _run(self, run: DenoiseRun) -> None:
        with self._scheduler.queued(run):
            try:
                while await self._wait_for_turn(run):
                    await self._start(run)
                    await self._take_steps(run)
                    if run.caller_left:
                        break
                    if run.steps_done == run.steps:
                        return run.events.put_nowait(await self._finish(run))
                    await self._pause(run)
            except Exception as error:
                run.events.put_nowait(error)
            if not self._ranks.lost:
                await asyncio.gather(self._ranks.call("abandon"), return_exceptions=True)

    async def _wait_for_turn(self, run: DenoiseRun) -> bool:
        """False if the caller has left."""
        if run.caller_left:
            return False
        if self._scheduler.holder is not run or self._ranks.lost:
            run.events.put_nowait(Waiting(self._replica))
        if run.saved and (seconds := run.seconds_to_checkpoint()) is not None:
            try:
                await asyncio.wait_for(self._scheduler.acquire(run), seconds)
            except TimeoutError:  # a paused run's last steps must be stored as well
                run.send_checkpoint(run.saved)
        await self._scheduler.acquire(run)
        await self.check_health()
        return not run.caller_left

    async def _start(self, run: DenoiseRun) -> None:
        run.events.put_nowait(Running(self._replica))
        if run.specs[0].lora_files:  # no rank starts until all hold the very bytes that the request names
            for refusal in filter(None, await self._ranks.call("read_loras", run.specs[0])):
                raise refusal
        started = await self._ranks.call("start", run.specs, run.text, run.pictures, run.saved)
        (run.steps_done, run.steps), run.saved = started[0], None
        if run.resumed_from_step is None:
            run.resumed_from_step = run.steps_done

    async def _take_steps(self, run: DenoiseRun) -> None:
        """Until the run ends, its caller leaves, or another run's turn comes."""
        while run.steps_done < run.steps and not run.caller_left:
            run.begin_step()
            run.events.put_nowait((await self._ranks.call("step", run.preview_is_due()))[0])
            run.steps_done += 1
            if self._pauses and run.seconds_to_checkpoint() == 0:
                run.send_checkpoint((await self._ranks.call("save"))[0])
            if self._scheduler.is_preempted(run) and self._pauses:
                return

    async def _pause(self, run: DenoiseRun) -> None:
        run.saved = (await self._ranks.call("pause"))[0]
        if not run.caller_left:  # otherwise nothing would cancel its wait
            self._scheduler.release(run)

    async def _finish(self, run: DenoiseRun) -> Finished:
        results: list[tuple[Latents, Denoised]] = await self._ranks.call("finish")
        latents, report = results[0]
        peak = max(each.trace.peak_memory_mb["denoiser"] for _, each in results)
        resumed: dict[str, object] = {"resumed_from_step": step} if (step := run.resumed_from_step) else {}
        return Finished(latents, replace(report, trace=report.trace | Trace([], {"denoiser": peak}, resumed)))
