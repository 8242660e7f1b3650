"""Takes one batch through a model's three stages: text encoder, denoiser and VAE decoder."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from deployments.backends.protocol import Backend, Call, Stream
from deployments.denoiser.coordinator import Finished, RunState
from deployments.generation.decode_parts import join_parts
from deployments.generation.report import stage_ms
from deployments.generation.resolve import ResolvedRequest
from deployments.planning.served_models import ServedModel
from deployments.runtime import metrics
from deployments.runtime.errors import DiedWhileQueued, StageCrashed, StageFailed
from models.spec import Spec
from models.wire import Denoised, Frames, Sound, Span, Step, Trace

CHECK_EVERY_S = 2


@dataclass(frozen=True)
class Progress:
    seed: int  # tells apart the clips of one request, such as the candidates of `best_of`
    stage: str  # "denoise" or "vae_decode"
    step: Step | None = None  # the step that has just finished


OnProgress = Callable[[Progress], None]
OnOutput = Callable[[Step | Sound | Frames], Awaitable[None]]


class StageRunner:
    def __init__(self, model: ServedModel, backend: Backend) -> None:
        self.model, self._backend = model, backend
        self.deployments = [setup.name for setup in model.stages.values()]
        self._text_encoder, self._denoiser, self._vae_decoder = (
            backend.handle(model.stages[stage].name) for stage in ("text_encoder", "denoiser", "vae_decoder")
        )

    def max_concurrent_batches(self) -> int:
        """One for each denoiser replica, and one more that is being encoded or decoded."""
        return max(1, self._backend.replicas(self.model.stages["denoiser"].name)) + 1

    async def check_stages(self) -> None:
        """Raises `StageFailed` if a stage has failed to load."""
        for name, state in (await self._backend.states(self.deployments, CHECK_EVERY_S)).items():
            if "error" in state:
                raise StageFailed(f"{name}: {state['error']}")

    async def run(
        self, batch: Sequence[ResolvedRequest], on_output: OnOutput, on_progress: OnProgress
    ) -> Denoised:
        """Gives `on_output` each step, then the sound and the frames. The result's trace has all stages."""
        calls: list[Call | Stream] = []
        work = asyncio.create_task(self._run(batch, on_output, on_progress, calls))
        try:
            # Serve lets a call wait forever for a replica that cannot start, so check for that meanwhile.
            while not (await asyncio.wait([work], timeout=CHECK_EVERY_S))[0]:
                await self.check_stages()
            return work.result()
        except BaseException:
            work.cancel()
            work.add_done_callback(lambda task: task.cancelled() or task.exception())  # or asyncio logs it
            for call in calls:  # cancelling a call does not cancel the calls whose results it waits for
                call.cancel()
            raise

    async def _run(
        self,
        batch: Sequence[ResolvedRequest],
        on_output: OnOutput,
        on_progress: OnProgress,
        calls: list[Call | Stream],
    ) -> Denoised:
        """Adds each call to `calls` as it starts, so that `run` can cancel it."""
        specs, start = [request.spec for request in batch], time.time()
        calls.append(text := self._text_encoder.call("encode", specs))
        encoded_pictures = None
        if pictures := [request.picture for request in batch if request.picture]:
            calls.append(encoded_pictures := self._vae_decoder.call("encode", specs, pictures))
        previews = any(request.previews for request in batch)
        calls.append(events := self._denoiser.stream("denoise", specs, text, encoded_pictures, previews))
        finished = await self._follow_steps(events, specs[0], on_output, on_progress)

        on_progress(Progress(specs[0].seed, "vae_decode"))
        parts = min(self.model.settings.vae_parallel, self.model.family.decode_parts(specs[0]))
        decodes = [
            self._vae_decoder.stream("decode", specs, finished.latents, k, parts) for k in range(parts)
        ]
        calls += decodes
        report, trace, muxing = finished.report, finished.report.trace, []
        async for chunk in join_parts(decodes, self.model.card.decode_axis):
            trace, arrived = trace | chunk.trace, time.time()
            for item, warnings in chunk.warnings.items() if isinstance(chunk, Frames) else ():
                report.notes[item].warnings.extend(warnings)
            await on_output(chunk)
            muxing.append(Span("mux", arrived, time.time()))
        self._record_metrics(trace | Trace(muxing), start)
        return replace(report, trace=trace)

    async def _follow_steps(
        self, events: Stream, spec: Spec, on_output: OnOutput, on_progress: OnProgress
    ) -> Finished:
        event = None
        try:
            async for event in events:
                if event is RunState.STARTED:
                    on_progress(Progress(spec.seed, "denoise"))
                elif isinstance(event, Step):
                    self._backend.record(metrics.STEP_SECONDS, event.ms / 1000, model=self.model.name)
                    on_progress(Progress(spec.seed, "denoise", event))
                    await on_output(event)
        except StageCrashed:
            if event is RunState.WAITING:
                raise DiedWhileQueued from None
            raise
        assert isinstance(event, Finished)
        return event

    def _record_metrics(self, trace: Trace, start: float) -> None:
        for stage, ms in stage_ms(trace.spans, start, time.time()).items():
            self._backend.record(metrics.STAGE_SECONDS, ms / 1000, model=self.model.name, stage=stage)
        for stage, mb in trace.peak_memory_mb.items():
            self._backend.record(metrics.PEAK_MEMORY, mb * 2**20, model=self.model.name, stage=stage)
