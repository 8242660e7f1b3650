"""Batches compatible images. No request waits for others: a batch is whatever has queued up meanwhile."""

import asyncio
import contextvars
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from deployments.generation.retries import BatchCrashed, Crashes
from deployments.planning.served_models import ServedModel
from deployments.scheduling.policy import QUANTUM_S, Policy, Run
from deployments.scheduling.ticket import Ticket
from models.errors import OutOfMemory
from models.out_of_memory import RecoveringLimit
from models.spec import Spec


class Batchable(Protocol):
    @property
    def model(self) -> ServedModel: ...

    @property
    def spec(self) -> Spec: ...

    @property
    def ticket(self) -> Ticket: ...


Item = TypeVar("Item", bound=Batchable)
Result = TypeVar("Result")


@dataclass(eq=False)
class _Pending(Generic[Item, Result]):
    item: Item
    batch_key: str
    result: asyncio.Future[Result]
    # A batch logs under its first request's id, but keeps running if only that request is cancelled.
    context: contextvars.Context


class Batcher(Generic[Item, Result]):
    """Batches the requests of one model. `run` takes a batch, and returns a result for each item.

    Only requests of one shape and priority wait for each other here. The stages order the batches.
    """

    def __init__(
        self,
        run: Callable[[Sequence[Item], Crashes], Awaitable[list[Result]]],
        max_concurrent_batches: Callable[[], int],
        max_batch: int,
        detached_context: Callable[[], contextvars.Context],
    ) -> None:
        self._run, self._max_concurrent_batches, self._max_batch = run, max_concurrent_batches, max_batch
        self._detached_context = detached_context
        self._waiting: list[_Pending[Item, Result]] = []
        self._running: dict[asyncio.Task[None], str] = {}  # the key of each batch
        self._learned_limits: dict[tuple[int, int], RecoveringLimit] = {}  # for sizes that ran out of memory

    async def submit(self, item: Item) -> Result:
        loop = asyncio.get_running_loop()
        result: asyncio.Future[Result] = loop.create_future()
        key = f"{item.ticket.priority} {item.spec.batch_key()}"
        self._waiting.append(_Pending(item, key, result, self._detached_context()))
        loop.call_soon(self._dispatch)  # not now, so that the other images of this request can join
        return await result

    def _dispatch(self) -> None:
        self._waiting = [pending for pending in self._waiting if not pending.result.done()]
        for key in dict.fromkeys(pending.batch_key for pending in self._waiting):
            for _ in range(self._max_concurrent_batches() - list(self._running.values()).count(key)):
                if not (compatible := [pending for pending in self._waiting if pending.batch_key == key]):
                    break
                batch = _fair_selection(compatible, self._batch_limit(compatible[0].item))
                self._waiting = [pending for pending in self._waiting if pending not in batch]
                self._start(batch)

    def _batch_limit(self, item: Item) -> int:
        learned = self._learned_limits.get(_size(item))
        return max(1, min(item.model.max_batch(item.spec), learned.value if learned else self._max_batch))

    def _start(self, batch: list[_Pending[Item, Result]]) -> None:
        task = asyncio.create_task(self._run_or_split(batch, Crashes()), context=batch[0].context)
        self._running[task] = batch[0].batch_key

        def start_next(_: object) -> None:
            del self._running[task]
            self._dispatch()

        def cancel_if_all_left(_: object) -> None:
            if all(pending.result.done() for pending in batch):
                task.cancel()

        task.add_done_callback(start_next)
        for pending in batch:
            pending.result.add_done_callback(cancel_if_all_left)

    async def _run_or_split(self, batch: list[_Pending[Item, Result]], crashes: Crashes) -> None:
        """A failed batch is split in two, until it fits in memory or the bad item fails alone."""
        if not (batch := [pending for pending in batch if not pending.result.done()]):
            return
        try:
            results = await self._run([pending.item for pending in batch], crashes)
        except BatchCrashed:  # halving would crash the stage at every level, and each crash is a reload
            for pending in batch:
                await self._run_or_split([pending], crashes.after_batch())
            return
        except Exception as error:
            half = len(batch) // 2
            if not half:
                if not batch[0].result.done():
                    batch[0].result.set_exception(error)
                return
            if isinstance(error, OutOfMemory):
                limit = self._learned_limits.setdefault(
                    _size(batch[0].item), RecoveringLimit(self._max_batch)
                )
                limit.lower_to(half)
            await self._run_or_split(batch[:half], Crashes())
            await self._run_or_split(batch[half:], Crashes())
            return
        for pending, result in zip(batch, results, strict=True):
            if not pending.result.done():
                pending.result.set_result(result)


def _fair_selection(waiting: Sequence[_Pending[Item, Result]], count: int) -> list[_Pending[Item, Result]]:
    """Up to `count` equal requests, shared among their tenants as the scheduler would.

    The tenant with the fewest waiting comes first, because a batch goes by its first item's ticket.
    """
    policy: Policy[Run] = Policy()
    by_run = {Run(pending.item.ticket, 1, 1): pending for pending in waiting}
    for run in by_run:
        policy.add(run)
    chosen: list[_Pending[Item, Result]] = []
    while policy.runs and len(chosen) < count:
        policy.charge(run := policy.pick(), QUANTUM_S)
        policy.remove(run)
        chosen.append(by_run[run])
    backlog = Counter(pending.item.ticket.tenant for pending in waiting)
    return sorted(chosen, key=lambda pending: backlog[pending.item.ticket.tenant])


def _size(item: Batchable) -> tuple[int, int]:
    return item.spec.width, item.spec.height
