"""Takes a batch through one model's three deployments."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from PIL.Image import Image
from ray.serve.handle import DeploymentHandle

from deployments.denoiser.deployment import Finished, RunState
from deployments.generation.decode_parts import join_parts
from deployments.generation.progress import WATCHER, Progress
from deployments.generation.retries import DiedWhileQueued, StageFailed, crash_reason
from deployments.generation.timeline import stage_ms
from deployments.ingress.routes.health import Stages
from deployments.planning.served_models import ServedModel
from deployments.runtime import metrics
from models.spec import Spec
from models.wire import Denoised, Frames, Sound, Span, Step, Trace

Listener = Callable[[Step | Sound | Frames], Awaitable[None]]

CHECK_S = 2


@dataclass(frozen=True)
class StageRunner:
    model: ServedModel
    stages: Stages
    text_encoder: DeploymentHandle
    denoiser: DeploymentHandle
    vae_decoder: DeploymentHandle

    @property
    def deployments(self) -> list[str]:
        return [handle.deployment_name for handle in (self.text_encoder, self.denoiser, self.vae_decoder)]

    @property
    def denoisers(self) -> int:
        """How many were running when Serve was last asked."""
        return max(1, self.stages.replicas(self.denoiser.deployment_name))

    async def check(self) -> None:
        """Raises if a stage has failed to load."""
        for name, state in (await self.stages.states(self.deployments, CHECK_S)).items():
            if "error" in state:
                raise StageFailed(f"{name}: {state['error']}")

    async def run(self, specs: list[Spec], pictures: Sequence[Image], listen: Listener) -> Denoised:
        """Tells `listen` of each step, then of the sound and frames. The report's trace covers all stages."""
        calls: list[Any] = []
        passage = asyncio.create_task(self._pass(specs, pictures, listen, calls))
        try:
            # Serve lets a call wait for ever for a replica that cannot start.
            while not (await asyncio.wait([passage], timeout=CHECK_S))[0]:
                await self.check()
            return passage.result()
        except BaseException:
            passage.cancel()
            passage.add_done_callback(lambda task: task.cancelled() or task.exception())  # or asyncio logs it
            for call in calls:  # a cancel does not travel upstream
                call.cancel()
            raise

    async def _pass(
        self, specs: list[Spec], pictures: Sequence[Image], listen: Listener, calls: list[Any]
    ) -> Denoised:
        watcher, start = WATCHER.get(), time.time()

        def tell(stage: str, step: Step | None = None) -> None:
            if watcher:
                watcher(Progress(specs[0].seed, stage, step))

        calls.append(self.text_encoder.encode.remote(specs))
        if pictures:
            calls.append(self.vae_decoder.encode.remote(specs, list(pictures)))
        encoded = calls[0], calls[1] if pictures else None
        calls.append(self.denoiser.options(stream=True).denoise.remote(specs, *encoded, watcher is not None))
        event = None
        try:
            async for event in calls[-1]:
                if event is RunState.STARTED:
                    tell("denoise")
                elif isinstance(event, Step):
                    metrics.STEP_SECONDS.record(event.ms / 1000, model=self.model.name)
                    tell("denoise", event)
                    await listen(event)
        except Exception as error:
            if event is RunState.WAITING and crash_reason(error):
                raise DiedWhileQueued from None
            raise
        assert isinstance(event, Finished)

        tell("vae_decode")
        trace, writing = event.report.trace, []
        parts = min(self.model.settings.vae_parallel, self.model.family.decode_parts(specs[0]))
        decode = self.vae_decoder.options(stream=True).decode
        calls += [decode.remote(specs, event.latents, part, parts) for part in range(parts)]
        async for part in join_parts(calls[-parts:], self.model.card.decode_axis):
            trace, arrived = trace | part.trace, time.time()
            for item, warnings in part.warnings.items() if isinstance(part, Frames) else ():
                event.report.notes[item].warnings.extend(warnings)
            await listen(part)
            writing.append(Span("mux", arrived, time.time()))
        self._measure(trace | Trace(writing), start)
        return replace(event.report, trace=trace)

    def _measure(self, trace: Trace, start: float) -> None:
        for stage, ms in stage_ms(trace.spans, start, time.time()).items():
            metrics.STAGE_SECONDS.record(ms / 1000, model=self.model.name, stage=stage)
        for stage, mb in trace.peak_memory_mb.items():
            metrics.PEAK_MEMORY.record(mb * 2**20, model=self.model.name, stage=stage)
