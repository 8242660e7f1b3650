"""The VaeDecoder deployment. It holds the VAE, so it also encodes input pictures."""

import asyncio
from collections.abc import AsyncIterator, Generator
from typing import TYPE_CHECKING

from PIL.Image import Image
from ray import serve

from deployments.planning.stage_setup import StageSetup
from deployments.runtime.stage_process import StageProcess
from deployments.runtime.worker import STAGE_OPTIONS, Worker, loading
from models.families.protocol import Family
from models.options import LoadOptions
from models.spec import Spec
from models.wire import EncodedPictures, Frames, Latents, Sound

if TYPE_CHECKING:
    from models.engines.vae import VaeEngine


def _load(family: Family, options: LoadOptions) -> "VaeEngine":
    from models.engines.vae import VaeEngine  # here, so that the builder does not load torch

    return VaeEngine(family, options)


@serve.deployment(**STAGE_OPTIONS)
class VaeDecoder:
    def __init__(self, family: Family, setup: StageSetup) -> None:
        self._worker = Worker()
        self._process = StageProcess(setup)
        with loading():
            self._engine = _load(family, self._process.options)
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
        with self._process.turn(specs):
            return self._engine.encode(specs, pictures)

    def _decode(
        self, specs: list[Spec], latents: Latents, part: int, parts: int
    ) -> Generator[Sound | Frames]:
        with self._process.turn(specs):
            yield from self._engine.decode(specs, latents, part, parts)
