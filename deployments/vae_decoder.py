"""The VaeDecoder deployment: turns latents into frames. It also encodes input pictures."""

import asyncio
from collections.abc import AsyncIterator, Generator
from typing import TYPE_CHECKING

from PIL.Image import Image

from deployments.planning.stage_setup import StageSetup
from deployments.runtime.host import Host
from deployments.runtime.stage_process import StageProcess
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
    def __init__(self, family: Family, setup: StageSetup, host: Host) -> None:
        self._host = host
        self._process = StageProcess(setup, host)
        with host.loading():
            self._engine = _load(family, self._process.options)
        self._busy = asyncio.Lock()  # a decode keeps state from one chunk to the next

    async def encode(self, specs: list[Spec], pictures: list[Image]) -> EncodedPictures:
        async with self._busy:
            return await self._host.run(self._encode, specs, pictures)

    async def decode(
        self, specs: list[Spec], latents: Latents, part: int = 0, parts: int = 1
    ) -> AsyncIterator[Sound | Frames]:
        """Streams, so that muxing overlaps decoding and a cancel takes effect between chunks."""
        async with self._busy:
            chunks = self._decode(specs, latents, part, parts)
            try:
                while (chunk := await self._host.run(next, chunks, None)) is not None:
                    yield chunk
            finally:
                self._host.run_later(chunks.close)

    def _encode(self, specs: list[Spec], pictures: list[Image]) -> EncodedPictures:
        with self._process.turn(specs):
            return self._engine.encode(specs, pictures)

    def _decode(
        self, specs: list[Spec], latents: Latents, part: int, parts: int
    ) -> Generator[Sound | Frames]:
        if budget := self._process.succeed_planned_replica():
            self._engine.tiling.budget = budget
        with self._process.turn(specs):
            yield from self._engine.decode(specs, latents, part, parts)
