"""Runs compatible images together. Nothing waits for company: a batch is whatever queued up meanwhile."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from deployments.generation.resolve import ResolvedRequest
from deployments.ingress.middleware.errors import cause_of
from deployments.runtime.detached import detached
from models.errors import OutOfMemory
from models.shortage import RecoveringLimit

T = TypeVar("T")


@dataclass(eq=False)
class _Item(Generic[T]):
    resolved: ResolvedRequest
    key: str
    result: asyncio.Future[T]
    context: contextvars.Context  # a batch runs under its first request's id, but survives its cancel


class Batcher(Generic[T]):
    """For one model. `lanes` tells how many batches keep all its denoisers busy."""

    def __init__(
        self,
        run: Callable[[Sequence[ResolvedRequest]], Awaitable[list[T]]],
        lanes: Callable[[], int],
        max_batch: int,
    ) -> None:
        self._run, self._lanes, self._max_batch = run, lanes, max_batch
        self._waiting: list[_Item[T]] = []
        self._running: set[asyncio.Task[None]] = set()
        self._fits: dict[tuple[int, int], RecoveringLimit] = {}  # for sizes that ran out of memory

    async def submit(self, resolved: ResolvedRequest) -> T:
        loop = asyncio.get_running_loop()
        item: _Item[T] = _Item(resolved, resolved.spec.batch_key(), loop.create_future(), detached())
        self._waiting.append(item)
        loop.call_soon(self._dispatch)  # after the request's other items have joined
        return await item.result

    def _dispatch(self) -> None:
        self._waiting = [item for item in self._waiting if not item.result.done()]
        while self._waiting and len(self._running) < self._lanes():
            first = self._waiting[0]
            batch = [item for item in self._waiting if item.key == first.key][: self._limit(first.order)]
            self._waiting = [item for item in self._waiting if item not in batch]
            self._start(batch)

    def _limit(self, resolved: ResolvedRequest) -> int:
        learnt = self._fits.get(_size(resolved))
        planned = resolved.model.max_batch(resolved.spec)
        return max(1, min(planned, learnt.value if learnt else self._max_batch))

    def _start(self, batch: list[_Item[T]]) -> None:
        task = asyncio.create_task(self._settle(batch), context=batch[0].context)
        self._running.add(task)

        def ended(_: object) -> None:
            self._running.discard(task)
            self._dispatch()

        def stop_if_unwanted(_: object) -> None:
            if all(item.result.done() for item in batch):
                task.cancel()

        task.add_done_callback(ended)
        for item in batch:
            item.result.add_done_callback(stop_if_unwanted)

    async def _settle(self, batch: list[_Item[T]]) -> None:
        """A batch that fails is halved, so that it comes to fit and a bad item fails alone."""
        if not (batch := [item for item in batch if not item.result.done()]):
            return
        try:
            results = await self._run([item.order for item in batch])
        except Exception as error:
            half = len(batch) // 2
            if not half:
                if not batch[0].result.done():
                    batch[0].result.set_exception(error)
                return
            if isinstance(cause_of(error), OutOfMemory):
                self._fits.setdefault(_size(batch[0].order), RecoveringLimit(self._max_batch)).lower_to(half)
            await self._settle(batch[:half])
            await self._settle(batch[half:])
            return
        for item, result in zip(batch, results, strict=True):
            if not item.result.done():
                item.result.set_result(result)


def _size(resolved: ResolvedRequest) -> tuple[int, int]:
    return resolved.spec.width, resolved.spec.height
