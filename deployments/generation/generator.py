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
from deployments.generation.clip_writer import Clip, Recorder
from deployments.generation.memory_check import LateGpus, check_memory
from deployments.generation.resolve import Order, resolve
from deployments.generation.retries import with_retries
from deployments.generation.stage_runner import Chain
from deployments.generation.vlm_assist import Assistant
from deployments.ingress.middleware.errors import ApiError
from deployments.media.inline import decode_inline
from deployments.media.pictures import load_picture
from deployments.planning.served_models import Model
from models.errors import Refused

MAX_PICTURE_SIDE = 4096  # it waits in memory with its request, and no model makes more


class Generation:
    def __init__(
        self, models: Sequence[Model], chains: Mapping[str, Chain], max_queue: int, assistant: Assistant
    ) -> None:
        self.models = {model.name: model for model in models}
        self.chains = chains
        self.assistant = assistant
        self.admission = Admission(max_queue)
        self._late_gpus = LateGpus(models)
        self.admitted = self.admission.slot

    def model(self, name: str | None) -> Model:
        if name is None:
            return next(iter(self.models.values()))
        if name not in self.models:
            message = f"there is no model {name!r}; served: {', '.join(self.models)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return self.models[name]

    async def order(self, sent: Mapping[str, Any], model: Model | None = None) -> Order:
        """`sent` has the validated fields that were not omitted."""
        order = resolve(model or self.model(sent.get("model")), sent)
        self.assistant.check(order)
        await self._late_gpus.look()
        check_memory(order.model, order.spec)
        if "image" not in sent:
            return order
        if model is None:  # a stored job names its model, and has its place already
            self.admission.check()  # before the picture takes time and memory
        try:
            picture = await asyncio.to_thread(_picture, sent["image"])
        except Refused as error:
            raise Refused(f"image: {error}", "image") from None
        order.model.family.check_picture(order.spec, picture.size)
        return replace(order, picture=picture)

    async def clip(self, order: Order, scratch: Path) -> Clip:
        """Generates into a new folder under `scratch`, which the caller removes."""
        return await self.assistant.clip(order, lambda each: self._one_clip(each, scratch))

    async def _one_clip(self, order: Order, scratch: Path) -> Clip:
        async def attempt() -> Clip:
            pictures = [order.picture] if order.picture else []
            with contextlib.closing(Recorder(order, Path(tempfile.mkdtemp(dir=scratch)))) as recorder:
                run = await self.chains[order.model.name].run([order.spec], pictures, recorder.listen)
                return await recorder.finish(run)

        return await with_retries(attempt)


def _picture(text: str) -> Image.Image:
    picture = load_picture(decode_inline(text))
    picture.thumbnail((MAX_PICTURE_SIDE, MAX_PICTURE_SIDE), Image.Resampling.LANCZOS)
    return picture
