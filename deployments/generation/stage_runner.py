"""Takes one batch through a model's stages: text encoder and denoiser first, and then the VAE decoder."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from deployments.backends.protocol import Backend, Call, Stream
from deployments.denoiser.run import RunOptions
from deployments.generation.decode_parts import join_parts
from deployments.generation.progress import Progress
from deployments.generation.rebalancing import Placed, Rebalancer
from deployments.generation.report import stage_ms
from deployments.generation.resolve import ResolvedRequest
from deployments.generation.retries import Crashes
from deployments.planning.served_models import ServedModel
from deployments.runtime import metrics
from deployments.runtime.errors import DiedWhileQueued, StageCrashed, StageFailed
from deployments.scheduling.events import Finished, Running, Waiting
from deployments.scheduling.forecast import StageTimes
from deployments.scheduling.policy import Run
from deployments.scheduling.scheduler import Scheduler
from deployments.scheduling.ticket import Ticket, batch_volume
from models.spec import Spec
from models.wire import Denoised, Frames, SavedRun, Sound, Span, Step, Trace

T = TypeVar("T")
CHECK_EVERY_S = 2
# The points of `Crashes`. The encoders are at 0, and each step and frame is one further than the last.
_FIRST_STEP, _FIRST_FRAME = 1, 10**6


@dataclass
class Batch:
    """Requests that go through the stages together. It lasts through all of their attempts."""

    requests: Sequence[ResolvedRequest]
    on_output: Callable[[Step | Sound | Frames], Awaitable[None]]
    on_progress: Callable[[Progress], None]
    crashes: Crashes
    steps_seen: int = 0

    @property
    def specs(self) -> list[Spec]:
        return [request.spec for request in self.requests]

    @property
    def ticket(self) -> Ticket:
        return self.requests[0].ticket

    def report(self, stage: str, step: Step | None = None, *, running: bool = True) -> None:
        self.on_progress(Progress(self.requests[0].spec.seed, stage, step, running))


class StageRunner:
    def __init__(self, model: ServedModel, backend: Backend) -> None:
        self.model, self._backend = model, backend
        self.deployments = [setup.name for setup in model.stages.values()]
        self.times = StageTimes()
        self._text_encoder, self._denoiser, self._vae_decoder = (
            backend.handle(model.stages[stage].name) for stage in ("text_encoder", "denoiser", "vae_decoder")
        )
        self._rebalancer = Rebalancer(self.denoisers)
        self._parallel_decodes: Scheduler[Run] = Scheduler()

    def denoisers(self) -> int:
        return max(1, self._backend.replicas(self.model.stages["denoiser"].name))

    def max_concurrent_batches(self) -> int:
        """One for each denoiser replica, and one more that is being encoded or decoded."""
        return self.denoisers() + 1

    async def check_stages(self) -> None:
        """Raises `StageFailed` if a stage has failed to load."""
        for name, state in (await self._backend.states(self.deployments, CHECK_EVERY_S)).items():
            if "error" in state:
                raise StageFailed(f"{name}: {state['error']}")

    async def denoise(self, batch: Batch) -> Finished:
        """One attempt. It gives `on_output` each step, and goes on from a job's checkpoint."""
        return await self._watched(batch, "denoise", lambda calls: self._denoise(batch, calls))

    async def decode(self, batch: Batch, finished: Finished) -> Denoised:
        """One attempt. It gives `on_output` the sound and the frames. The result's trace has all stages."""
        return await self._watched(batch, "vae_decode", lambda calls: self._decode(batch, finished, calls))

    async def _watched(
        self, batch: Batch, stage: str, attempt: Callable[[list[Call | Stream]], Coroutine[Any, Any, T]]
    ) -> T:
        """`attempt` adds each of its calls to the list, so that they can be cancelled here."""
        calls: list[Call | Stream] = []
        work = asyncio.create_task(attempt(calls))
        try:
            # Serve lets a call wait forever for a replica that cannot start, so check for that meanwhile.
            while not (await asyncio.wait([work], timeout=CHECK_EVERY_S))[0]:
                await self.check_stages()
                self._rebalancer.check()
            return work.result()
        except BaseException:
            work.cancel()
            work.add_done_callback(lambda task: task.cancelled() or task.exception())  # or asyncio logs it
            for call in calls:  # cancelling a call does not cancel the calls whose results it waits for
                call.cancel()
            raise
        finally:
            batch.on_progress(Progress(batch.specs[0].seed, stage, running=False, left=True))

    async def _denoise(self, batch: Batch, calls: list[Call | Stream]) -> Finished:
        specs, first = batch.specs, batch.requests[0]
        batch.crashes.reach(0)
        options, saved = RunOptions(batch.ticket, any(each.previews for each in batch.requests)), None
        if checkpoints := first.checkpoints:
            options = replace(
                options, checkpoint_every_s=checkpoints.every_s, checkpoint_at_end=checkpoints.at_end
            )
            if (saved := await checkpoints.load(first.spec.seed)) and batch.steps_seen < saved.step:
                async for step in checkpoints.steps_before(first.spec.seed, saved):
                    await batch.on_output(step)
        pictures = [request.inputs for request in batch.requests if request.inputs]
        seen = pictures if self.model.card.text_sees_inputs else []
        encoders = [self._text_encoder.call("encode", specs, batch.ticket, seen)]
        if pictures:
            encoders.append(self._vae_decoder.call("encode", specs, pictures, batch.ticket))
        calls += encoders
        inputs = specs, encoders[0], encoders[1] if pictures else None, options, saved
        with self._rebalancer.tracking(batch.ticket) as placed:
            while True:
                calls.append(events := self._denoiser.stream("denoise", *inputs))
                try:
                    if finished := await self._follow(batch, events, placed, saved.step if saved else 0):
                        return finished
                except DiedWhileQueued:
                    for encoder in encoders:  # if one of them is what died, this raises that crash
                        await encoder
                    raise
                calls.pop().cancel()

    async def _follow(self, batch: Batch, events: Stream, placed: Placed, steps_done: int) -> Finished | None:
        """None if the run should move to another replica."""
        checkpoints, running = batch.requests[0].checkpoints, False
        try:
            while event := await (anext(events) if placed.begun else _unless_moved(events, placed)):
                if isinstance(event, Finished):
                    await anext(events, None)  # lets the call end, instead of being cancelled
                    return event
                if isinstance(event, Waiting | Running):
                    running = isinstance(event, Running)
                    self._rebalancer.arrived(placed, event.replica, running)
                    batch.report("denoise", running=running)
                if isinstance(event, Step):
                    steps_done = batch.steps_seen = event.index + 1
                    self._backend.record(metrics.STEP_SECONDS, event.ms / 1000, model=self.model.name)
                    self.times.record("step", batch_volume(batch.specs), event.ms / 1000)
                    batch.report("denoise", event)
                    await batch.on_output(event)
                if checkpoints and isinstance(event, Step | SavedRun):
                    await checkpoints.store(batch.specs[0].seed, event)
                batch.crashes.reach(_FIRST_STEP + steps_done)
        except StageCrashed:
            if running:
                raise
            raise DiedWhileQueued from None
        return None

    async def _decode(self, batch: Batch, finished: Finished, calls: list[Call | Stream]) -> Denoised:
        specs, frames = batch.specs, 0
        batch.crashes.reach(_FIRST_FRAME)
        parts = min(self.model.settings.vae_parallel, self.model.family.decode_parts(specs[0]))
        async with self._in_order(batch):
            streams = [
                self._vae_decoder.stream("decode", specs, finished.latents, batch.ticket, part, parts)
                for part in range(parts)
            ]
            calls += streams
            decodes = [_chunks(batch, stream, await anext(stream)) for stream in streams]
        notes = [replace(each, warnings=list(each.warnings)) for each in finished.report.notes]
        trace, muxing = finished.report.trace, []
        async for chunk in join_parts(decodes, self.model.card.decode_axis):
            trace, arrived = trace | chunk.trace, time.time()
            if isinstance(chunk, Frames):
                batch.crashes.reach(_FIRST_FRAME + (frames := frames + chunk.pixels.shape[1]))
                for item, warnings in chunk.warnings.items():
                    notes[item].warnings.extend(warnings)
            await batch.on_output(chunk)
            muxing.append(Span("mux", arrived, time.time()))
            batch.report("vae_decode")
        self._record_metrics(batch, trace | Trace(muxing))
        return replace(finished.report, notes=notes, trace=trace)

    @contextlib.asynccontextmanager
    async def _in_order(self, batch: Batch) -> AsyncIterator[None]:
        """With `vae_parallel`, a replica takes one call at a time, so decodes have to queue here instead."""
        if self.model.settings.vae_parallel == 1:
            yield
            return
        with self._parallel_decodes.queued(run := Run(batch.ticket, 1, batch_volume(batch.specs))):
            await self._parallel_decodes.acquire(run)
            yield

    def _record_metrics(self, batch: Batch, trace: Trace) -> None:
        timings = stage_ms(trace.spans, batch.ticket.arrived, time.time())
        self.times.record("decode", batch_volume(batch.specs), timings.get("vae_decode", 0) / 1000)
        for stage, ms in timings.items():
            self._backend.record(metrics.STAGE_SECONDS, ms / 1000, model=self.model.name, stage=stage)
        for stage, mb in trace.peak_memory_mb.items():
            self._backend.record(metrics.PEAK_MEMORY, mb * 2**20, model=self.model.name, stage=stage)


async def _unless_moved(events: Stream, placed: Placed) -> Any:
    """The next event, or None if the rebalancer asks first for the run to move."""
    event, move = asyncio.ensure_future(anext(events)), asyncio.ensure_future(placed.move.wait())
    try:
        await asyncio.wait([event, move], return_when=asyncio.FIRST_COMPLETED)
        if event.done():
            return event.result()
        placed.move.clear()
        return None
    finally:
        event.cancel()
        event.add_done_callback(lambda task: task.cancelled() or task.exception())  # or asyncio logs it
        move.cancel()


async def _chunks(batch: Batch, stream: Stream, first: Waiting | Running) -> AsyncIterator[Sound | Frames]:
    """One decode's sound and frames. Its other events become progress."""
    event: object = first
    try:
        while event is not None:
            if isinstance(event, Sound | Frames):
                yield event
            else:
                batch.report("vae_decode", running=isinstance(event, Running))
            event = await anext(stream, None)
    except StageCrashed:
        if isinstance(event, Waiting):
            raise DiedWhileQueued from None
        raise
