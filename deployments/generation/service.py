"""The one path that every clip, image and job takes: `resolve` a request, then `generate` its file."""

import asyncio
import contextlib
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from deployments.backends.protocol import Backend
from deployments.generation.admission import Admission
from deployments.generation.batching import Batcher
from deployments.generation.extension import extend, plan_extension
from deployments.generation.input_defaults import input_defaults
from deployments.generation.input_files import input_files, without_base64
from deployments.generation.loras import with_lora_files
from deployments.generation.memory_check import GpuWatcher, check_memory
from deployments.generation.progress import OnProgress, Phase, Progress
from deployments.generation.read_inputs import read_inputs
from deployments.generation.resolve import ImageFormat, ResolvedRequest, resolve
from deployments.generation.retries import Crashes, Retrier
from deployments.generation.stage_runner import Batch, StageRunner
from deployments.generation.tasks import EXTEND, choose_task
from deployments.generation.timeline import Activity, Timeline
from deployments.generation.vlm_assist import VlmAssistant
from deployments.generation.vlm_client import VlmClients
from deployments.generation.writers import OutputFile, decoding, open_writer
from deployments.media.stored_inputs import OpenSpool
from deployments.planning.served_models import ServedModel
from deployments.planning.served_vlms import ServedVlm
from deployments.runtime.errors import ApiError, DiedWhileQueued, StageCrashed
from deployments.scheduling.ticket import Ticket
from deployments.tenants.tenant import EVERYONE, Tenant
from models.errors import LoraChanged, OutOfMemory, Refused
from models.spec import Spec
from models.wire import Frames, Sound, Step

T = TypeVar("T")
LORA_CHANGES = 2  # how often a request starts again because a file of `lora_dir` was replaced meanwhile


@dataclass(frozen=True)
class _BatchItem:
    request: ResolvedRequest
    scratch: Path
    on_progress: OnProgress
    on_phase: Callable[[Phase], None]

    @property
    def model(self) -> ServedModel:
        return self.request.model

    @property
    def spec(self) -> Spec:
        return self.request.spec

    @property
    def ticket(self) -> Ticket:
        return self.request.ticket


class GenerationService:
    def __init__(
        self,
        models: Sequence[ServedModel],
        vlms: Sequence[ServedVlm],
        backend: Backend,
        max_queue: int,
        embed_prompt: bool = False,
    ) -> None:
        self.models = {model.name: model for model in models}
        self.runners = {model.name: StageRunner(model, backend) for model in models}
        self.admission = Admission(max_queue)
        self.activity = Activity()
        self.open_spool: OpenSpool = tempfile.TemporaryFile  # for decoded inputs that wait
        self._backend, self._embed_prompt = backend, embed_prompt
        self._retrier = Retrier(backend.record)
        self.vlms = VlmClients(vlms, backend, self._retrier)
        self._assistant = VlmAssistant(self.vlms)
        self._gpu_watcher = GpuWatcher(models, backend.nodes)
        self._batchers = {
            name: Batcher(
                self._run_batch,
                runner.max_concurrent_batches,
                runner.model.card.max_batch,
                backend.detached_context,
            )
            for name, runner in self.runners.items()
        }

    def model(self, name: str | None, *, by_source: bool = True) -> ServedModel:
        """The first model is the default. A name that no model has may be a model's `source`."""
        if name is None:
            return next(iter(self.models.values()))
        if name not in self.models:
            if by_source and (found := with_source(self.models.values(), name)):
                return found
            message = f"there is no model {name!r}; served: {', '.join(self.models)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return self.models[name]

    async def resolve(
        self,
        sent: Mapping[str, Any],
        image_format: ImageFormat | None = None,
        *,
        tenant: Tenant = EVERYONE,
        like_source: bool = False,
        stored_job_model: ServedModel | None = None,
    ) -> ResolvedRequest:
        """Fills in defaults and makes every check that needs no weights. Raises `Refused` or `ApiError`.

        `sent` has the validated `ClipFields` that were not omitted. Its media may also be bytes or paths, but
        no ids. Without `image_format` the result is a clip. An edit is `like_source` in size and frame rate.
        """
        model = stored_job_model or self.model(sent.get("model"))
        choose_task(model, sent)  # a wrong input is refused before any is decoded
        files, warnings = await without_base64(input_files(sent)), list[str]()
        if files and not stored_job_model:  # a stored job has been admitted, and has its defaults
            self.admission.check(tenant)  # refuse now, before decoding costs time and memory
            added, warnings = await input_defaults(model, sent, files[0], like_source=like_source)
            sent = {**sent, **added}
        request = (
            _as_image(resolve(model, sent), image_format) if image_format else _as_clip(resolve(model, sent))
        )
        request = replace(
            request, ticket=tenant.ticket(sent.get("priority")), embed_prompt=self._embed_prompt
        )
        request.warnings.extend(warnings)
        self._assistant.check(request)
        request = replace(request, spec=await with_lora_files(model, request.spec))
        await self._gpu_watcher.update_plans()
        check_memory(model, request.spec)
        if EXTEND in sent:
            request = await plan_extension(request, files[0], self.open_spool)
        elif files:
            request = await read_inputs(request, files, self.open_spool)
        if files:
            check_memory(model, request.spec)  # again, now that the pictures' sizes are known
        return request

    def model_for(self, sent: Mapping[str, Any], preferred: str | None = None) -> ServedModel:
        """The model that `sent` names. Otherwise the first that can do this edit, `preferred` before all."""
        if "model" not in sent:
            for model in sorted(self.models.values(), key=lambda model: model.name != preferred):
                with contextlib.suppress(Refused):
                    if choose_task(model, sent) != "i2v" or EXTEND in sent:  # a first frame is no edit
                        return model
        return self.model(sent.get("model"))

    async def generate(
        self,
        request: ResolvedRequest,
        scratch: Path,
        on_progress: OnProgress = lambda _: None,
        *,
        job: str | None = None,
        on_timeline: Callable[[Timeline], None] = lambda _: None,
    ) -> OutputFile:
        """Writes the clip or image under `scratch`, which the caller removes."""
        kind = "image" if request.image_format else "clip"
        timeline = Timeline(request.ticket.tenant, request.model.name, kind, job, on_timeline)
        files: dict[int, Path] = {}

        async def generate_candidate(candidate: ResolvedRequest) -> OutputFile:
            if request.fields.get("enhance_prompt"):
                timeline.revised_prompt = candidate.spec.prompt
            on_phase = partial(timeline.enter, candidate.spec.seed)
            once = partial(self._generate_one, scratch=scratch, on_progress=on_progress, on_phase=on_phase)
            output = await (
                extend(candidate, scratch, self.open_spool, once) if candidate.extension else once(candidate)
            )
            files[candidate.spec.seed] = output.path
            peaks = output.report.effective["peak_memory_mb_by_stage"]
            self.activity.peak_memory_mb[request.model.name] = peaks
            if request.fields.get("best_of") and self.vlms.clients:
                on_phase("best_of")
            return output

        with self.activity.tracking(timeline):
            if request.fields.get("enhance_prompt"):
                timeline.enter(request.spec.seed, "enhance_prompt")
            best = await self._assistant.generate(request, generate_candidate, timeline.scored)
        best.report.runners_up = {seed: path for seed, path in files.items() if path != best.path}
        return best

    async def _generate_one(
        self,
        request: ResolvedRequest,
        scratch: Path,
        on_progress: OnProgress,
        on_phase: Callable[[Phase], None],
    ) -> OutputFile:
        for _ in range(LORA_CHANGES):
            try:
                return await self._generate_item(_BatchItem(request, scratch, on_progress, on_phase))
            except LoraChanged:
                request = replace(request, spec=await with_lora_files(request.model, request.spec))
        return await self._generate_item(_BatchItem(request, scratch, on_progress, on_phase))

    async def _generate_item(self, item: _BatchItem) -> OutputFile:
        if item.request.image_format:
            item.on_phase("queue")
            result = await self._batchers[item.model.name].submit(item)
        else:  # a clip is a batch of one. It goes to its stages at once, so autoscaling sees the backlog
            (result,) = await self._run_batch([item], Crashes())
        if isinstance(result, BaseException):
            raise result
        return result

    async def _run_batch(
        self, items: Sequence[_BatchItem], crashes: Crashes
    ) -> list[OutputFile | BaseException]:
        """An error in the list is that item's own, such as a file that could not be written."""
        writers = [open_writer(item.request, item.scratch, index) for index, item in enumerate(items)]

        async def on_output(output: Step | Sound | Frames) -> None:
            for writer in writers:
                await writer.add(output)

        def enter(phase: Phase) -> None:
            for item in items:
                item.on_phase(phase)

        def on_progress(progress: Progress) -> None:
            if not progress.left:
                enter(progress.phase)
            if progress.step and len(items) > 1:  # a batch has one preview, which may be another tenant's
                progress = replace(progress, step=replace(progress.step, preview=None))
            for item in items:
                item.on_progress(replace(progress, seed=item.spec.seed))

        async def with_retries(half: Callable[[], Awaitable[T]]) -> T:
            async def attempt() -> T:
                try:
                    return await half()
                except (StageCrashed, DiedWhileQueued, OutOfMemory):
                    enter("recovering")
                    raise

            return await self._retrier.run(attempt, crashes=crashes, is_batch=len(items) > 1)

        async def decode() -> list[OutputFile | BaseException]:
            async with decoding(writers):
                result = await runner.decode(batch, finished)
                enter("mux")
                return await asyncio.gather(
                    *(writer.finish(result) for writer in writers), return_exceptions=True
                )

        runner = self.runners[items[0].model.name]
        batch = Batch([item.request for item in items], on_output, on_progress, crashes)
        # The denoiser's first event ends this phase. Without a denoiser, the wait is for one to start.
        enter("text_encode" if self._backend.replicas(runner.model.stages["denoiser"].name) else "queue")
        # The two halves are retried apart, so a VAE's death repeats only the decode.
        finished = await with_retries(partial(runner.denoise, batch))
        batch.report("vae_decode", running=False)
        return await with_retries(decode)


def with_source(models: Iterable[ServedModel], source: str) -> ServedModel | None:
    """The first model with this source, as the config has it or as it was opened."""
    return next((m for m in models if source in (m.settings.source, m.family.checkpoint.source)), None)


def _as_clip(request: ResolvedRequest) -> ResolvedRequest:
    (width, height), spec = request.output_size, request.spec
    odd_size = request.fields.get("size") == f"{width}x{height}" and (width % 2 or height % 2)
    if odd_size and request.clip_format.name == "mp4":
        side = "width" if width % 2 else "height"
        raise Refused(f"the {side} in size must be even for H.264, but size is {width}x{height}", side)
    request.warnings.extend(request.clip_format.check((width, height), spec.fps, spec.num_frames))
    return request


def _as_image(request: ResolvedRequest, image_format: ImageFormat) -> ResolvedRequest:
    if request.spec.task == "i2v":
        request.warnings.append(
            f"{request.model.name} is a video model and takes image as its first frame, so the result is "
            "that picture again, not an edit; send it to /v1/videos to animate it, or to /v1/images/edits"
        )
    # The config's defaults may have these, for clips.
    fields = {name: value for name, value in request.fields.items() if name not in ("output_format", "crf")}
    return replace(request, fields=fields, image_format=image_format)
