"""What every generating route does: find the model, check the request, admit it and run it."""

import asyncio
import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from deployments.generation.admission import Admission
from deployments.generation.clip_writer import ClipWriter, OutputFile
from deployments.generation.memory_check import GpuWatcher, check_memory
from deployments.generation.resolve import ResolvedRequest, resolve
from deployments.generation.retries import with_retries
from deployments.generation.stage_runner import StageRunner
from deployments.generation.vlm_assist import VlmAssistant
from deployments.ingress.middleware.errors import ApiError
from deployments.media.inline import decode_inline
from deployments.media.pictures import load_picture
from deployments.planning.served_models import ServedModel
from models.errors import Refused

MAX_PICTURE_SIDE = 4096  # it waits in memory with its request, and no model makes more


class GenerationService:
    def __init__(
        self,
        models: Sequence[ServedModel],
        chains: Mapping[str, StageRunner],
        max_queue: int,
        assistant: VlmAssistant,
    ) -> None:
        self.models = {model.name: model for model in models}
        self.chains = chains
        self.assistant = assistant
        self.admission = Admission(max_queue)
        self._late_gpus = GpuWatcher(models)
        self.admitted = self.admission.slot

    def model(self, name: str | None) -> ServedModel:
        if name is None:
            return next(iter(self.models.values()))
        if name not in self.models:
            message = f"there is no model {name!r}; served: {', '.join(self.models)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return self.models[name]

    async def order(self, sent: Mapping[str, Any], model: ServedModel | None = None) -> ResolvedRequest:
        """`sent` has the validated fields that were not omitted."""
        resolved = resolve(model or self.model(sent.get("model")), sent)
        self.assistant.check(resolved)
        await self._late_gpus.look()
        check_memory(resolved.model, resolved.spec)
        if "image" not in sent:
            return resolved
        if model is None:  # a stored job names its model, and has its place already
            self.admission.check()  # before the picture takes time and memory
        try:
            picture = await asyncio.to_thread(_picture, sent["image"])
        except Refused as error:
            raise Refused(f"image: {error}", "image") from None
        resolved.model.family.check_picture(resolved.spec, picture.size)
        return replace(resolved, picture=picture)

    async def clip(self, resolved: ResolvedRequest, scratch: Path) -> OutputFile:
        """Generates into a new folder under `scratch`, which the caller removes."""
        return await self.assistant.clip(resolved, lambda each: self._one_clip(each, scratch))

    async def _one_clip(self, resolved: ResolvedRequest, scratch: Path) -> OutputFile:
        async def attempt() -> OutputFile:
            pictures = [resolved.picture] if resolved.picture else []
            with contextlib.closing(ClipWriter(resolved, Path(tempfile.mkdtemp(dir=scratch)))) as recorder:
                run = await self.chains[resolved.model.name].run([resolved.spec], pictures, recorder.listen)
                return await recorder.finish(run)

        return await with_retries(attempt)


def _picture(text: str) -> Image.Image:
    picture = load_picture(decode_inline(text))
    picture.thumbnail((MAX_PICTURE_SIDE, MAX_PICTURE_SIDE), Image.Resampling.LANCZOS)
    return picture
