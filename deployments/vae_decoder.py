"""The VaeDecoder deployment: turns latents into frames. It also encodes input pictures."""

import asyncio
from collections.abc import AsyncIterator, Generator
from typing import TYPE_CHECKING

from PIL.Image import Image

from deployments.planning.stage_setup import StageSetup
from deployments.runtime.stage_device import StageDevice
from deployments.runtime.worker import Worker
from models.families.protocol import Family
from models.loading.options import LoadOptions
from models.spec import Spec
from models.wire import EncodedPictures, Frames, Latents, Sound

if TYPE_CHECKING:
    from models.engines.vae import VaeEngine


def _load(family: Family, options: LoadOptions) -> "VaeEngine":
    from models.engines.vae import VaeEngine  # imported here, so that the builder never imports torch

    return VaeEngine(family, options)


class VaeDecoder:
    def __init__(self, family: Family, setup: StageSetup, worker: Worker) -> None:
        self._worker = worker
        self._device = StageDevice(setup, worker)
        with worker.loading():
            self._engine = _load(family, self._device.options)
        self._busy = asyncio.Lock()  # a decode keeps state from one chunk to the next

    async def encode(self, specs: list[Spec], pictures: list[Image]) -> EncodedPictures:
        async with self._busy:
            return await self._worker.run(self._encode, specs, pictures)

    async def decode(
        self, specs: list[Spec], latents: Latents, part: int = 0, parts: int = 1
    ) -> AsyncIterator[Sound | Frames]:
        """Streams, so that muxing overlaps decoding and a cancel takes effect between chunks."""
        async with self._busy:
            chunks = self._decode(specs, latents, part, parts)
            try:
                while (chunk := await self._worker.run(next, chunks, None)) is not None:
                    yield chunk
            finally:
                self._worker.run_later(chunks.close)

    def _encode(self, specs: list[Spec], pictures: list[Image]) -> EncodedPictures:
        with self._device.turn(specs):
            return self._engine.encode(specs, pictures)

    def _decode(
        self, specs: list[Spec], latents: Latents, part: int, parts: int
    ) -> Generator[Sound | Frames]:
        if budget := self._device.inherit_planned_budget():
            self._engine.tiling.budget = budget
        with self._device.turn(specs):
            yield from self._engine.decode(specs, latents, part, parts)
