"""The Vlm deployment: a vision-language model that chats, scores replies and judges clips."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import TYPE_CHECKING

from deployments.outside_vlm.engine import OutsideEngine
from deployments.planning.served_vlms import ServedVlm
from deployments.runtime.worker import Worker
from models.errors import SetupError
from models.loading.options import cores
from models.vlm.chat import ChatMessage, ChatOutput, ChatRequest, ScoreOutput

if TYPE_CHECKING:
    from models.vlm.engine import VlmEngine


def _load_engine(vlm: ServedVlm) -> "VlmEngine | OutsideEngine":
    if vlm.settings.url:
        return OutsideEngine(vlm.name, vlm.settings)
    # Imported here, so that the builder never imports torch.
    from models.vlm.engine import VlmEngine
    from models.vlm.loading import load

    settings = vlm.settings
    model, processor = load(
        vlm.source, settings.revision, settings.dtype, settings.trust_remote_code, vlm.gpus > 0
    )
    # Leave one core for Ray. A token takes hundreds of small operations, and one busy core stalls each.
    threads = settings.threads or max(1, cores() - 1)
    limits = settings.max_context, settings.max_batch, settings.max_batch_tokens
    return VlmEngine(
        model, processor, *limits, threads, int(settings.prefix_cache_gib * 2**30), settings.compile
    )


class Vlm:
    def __init__(self, vlm: ServedVlm | None, worker: Worker) -> None:
        """None keeps the name `Vlm` valid in a config that has `vlm: null`; it is never called."""
        self._vlm, self._worker, self._engine = vlm, worker, None
        self._failure: SetupError | None = None
        self._loading = asyncio.Lock()
        if vlm:
            # The planned move holds only for the planned share, on a node with enough GPUs.
            as_planned = vlm.gpu_offset and abs(worker.gpu_share(vlm.gpus) - vlm.gpus) < 1e-4
            if as_planned and worker.gpu_count() >= vlm.spread_over:
                worker.select_gpu(vlm.gpu_offset)
            # Do not raise: Serve would give up on the deployment, even after a brief outage of the hub.
            try:
                self._engine = self._load()
            except SetupError as error:
                logging.getLogger("ray.serve").error("%s", error)
                self._failure = error

    async def check_health(self) -> None:
        if self._engine and not self._engine.alive:
            raise RuntimeError("the model's thread has ended, or its GPU no longer answers")

    async def close(self) -> None:
        if isinstance(self._engine, OutsideEngine):
            await self._engine.close()
        elif self._engine:
            await asyncio.to_thread(self._engine.close)

    async def stream(self, chat: ChatRequest) -> AsyncIterator[ChatOutput]:
        async with aclosing((await self._ready()).stream(chat)) as pieces:
            async for piece in pieces:
                yield piece

    async def complete(self, chat: ChatRequest) -> ChatOutput:
        return await (await self._ready()).complete(chat)

    async def choices(self, chat: ChatRequest) -> list[ChatOutput]:
        return await (await self._ready()).choices(chat)

    async def score(self, messages: list[ChatMessage], target: str, tenant: str | None = None) -> ScoreOutput:
        return await (await self._ready()).score(messages, target, tenant)

    async def judge(self, messages: list[ChatMessage]) -> float:
        return await (await self._ready()).judge(messages)

    async def _ready(self) -> "VlmEngine | OutsideEngine":
        """The load is shielded from cancellation. Otherwise the next caller would start a second one."""
        return self._engine or await asyncio.shield(self._load_again())

    async def _load_again(self) -> "VlmEngine | OutsideEngine":
        async with self._loading:
            if failure := self._failure:  # the first request gets the constructor's error; later ones retry
                self._failure = None
                raise failure
            self._engine = self._engine or await self._worker.load(self._load)
            return self._engine

    def _load(self) -> "VlmEngine | OutsideEngine":
        assert self._vlm is not None
        with self._worker.loading():
            return _load_engine(self._vlm)
