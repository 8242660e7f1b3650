"""The memory that all of an ingress's requests share. A request waits until its part is free.

A request takes these budgets in the order in which they are defined below, so none can deadlock.
"""

import asyncio
import contextlib
import ctypes
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeVar

from deployments.scheduling.ticket import PRIORITIES, Ticket

MIB = 2**20
OVERDUE_S = 30  # after waiting this long, a request is no longer passed over
_TRIM_AFTER_S = 1

T = TypeVar("T")


@dataclass(eq=False)
class Share:
    """One request's part of a budget."""

    size: int
    ticket: Ticket | None
    lane: "_Lane"
    asked: float = field(default_factory=time.monotonic)
    granted: Future[None] = field(default_factory=Future)

    def release(self) -> None:
        """May be called from any thread, and more than once."""
        self.lane.remove(self)
        if self.size >= MIB:
            _trimmer.soon()

    def place(self, now: float) -> tuple[int, float]:
        """Work without a ticket is brief and its caller is waiting, so it goes before any priority."""
        if now - self.asked > OVERDUE_S:
            return -len(PRIORITIES) - (self.ticket is None) - 1, self.asked
        if self.ticket is None:
            return -len(PRIORITIES), self.asked
        return -PRIORITIES.index(self.ticket.priority), self.ticket.arrived


class _Lane:
    """It has a lock, because threads release shares, and one process may run several services."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.holding: list[Share] = []
        self.waiting: list[Share] = []
        self._lock = threading.RLock()

    def add(self, share: Share) -> None:
        with self._lock:
            self.waiting.append(share)
            self._grant()

    def remove(self, share: Share) -> None:
        with self._lock:
            self.holding = [other for other in self.holding if other is not share]
            self.waiting = [other for other in self.waiting if other is not share]
            self._grant()

    def _grant(self) -> None:
        now = time.monotonic()
        self.waiting.sort(key=lambda share: share.place(now))
        while self.waiting:
            if self.holding and sum(s.size for s in (*self.holding, self.waiting[0])) > self.limit:
                return
            share = self.waiting.pop(0)
            if share.granted.set_running_or_notify_cancel():
                self.holding.append(share)
                share.granted.set_result(None)


class Budget:
    """`limit` bytes, and `reserve` more for small shares, so that those never wait behind large ones.

    A share that is larger than `limit` is granted when it would be the only large one.
    """

    def __init__(self, limit: int, reserve: int) -> None:
        self.large, self.small = _Lane(limit), _Lane(reserve)

    @property
    def held(self) -> int:
        return sum(share.size for share in (*self.large.holding, *self.small.holding))

    @property
    def waiting(self) -> int:
        return len(self.large.waiting) + len(self.small.waiting)

    async def take(self, size: int, ticket: Ticket | None = None) -> Share:
        share = Share(size, ticket, self.small if size <= self.small.limit // 2 else self.large)
        share.lane.add(share)
        try:
            if not share.granted.done():
                await asyncio.wrap_future(share.granted)
        except BaseException:
            share.release()
            raise
        return share

    @contextlib.asynccontextmanager
    async def hold(self, size: int, ticket: Ticket | None = None) -> AsyncIterator[Share]:
        share = await self.take(size, ticket)
        try:
            yield share
        finally:
            share.release()

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """Runs `work` in a thread, which keeps its share until it ends, even if the caller leaves."""
        share = await self.take(size)
        running = asyncio.ensure_future(asyncio.to_thread(work))
        running.add_done_callback(lambda task: (share.release(), task.cancelled() or task.exception()))
        return await asyncio.shield(running)


class _Trimmer:
    """glibc keeps freed memory for later use. This gives it back to the system, at most once a second."""

    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._due = threading.Lock()

    def soon(self) -> None:
        if self._trim and self._due.acquire(blocking=False):
            timer = threading.Timer(_TRIM_AFTER_S, self._run)
            timer.daemon = True
            timer.start()

    def _run(self) -> None:
        assert self._trim is not None
        self._due.release()
        self._trim(0)


_trimmer = _Trimmer()

BODIES = Budget(256 * MIB, reserve=32 * MIB)  # bodies, from parsing until their pictures are on disk
CODECS = Budget(640 * MIB, reserve=96 * MIB)  # encoders, and decoders of pictures, videos and thumbnails
