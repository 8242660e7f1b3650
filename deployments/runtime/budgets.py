"""The memory that all of an ingress's requests share. A request waits until its part is free.

A request takes these budgets in the order in which they are defined below, so none can deadlock.
"""

import asyncio
import contextlib
import ctypes
import gc
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import TypeVar

from deployments.scheduling.ticket import PRIORITIES, Ticket

MIB = 2**20
OVERDUE_S = 30  # after waiting this long, a request is no longer passed over
_TRIM_AFTER_S = 2
_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h

T = TypeVar("T")


@dataclass(eq=False)
class Share:
    """One request's part of a budget."""

    size: int
    ticket: Ticket | None
    budget: "Budget"
    in_reserve: bool = False
    asked: float = field(default_factory=time.monotonic)
    granted: Future[None] = field(default_factory=Future)

    def release(self) -> None:
        """May be called from any thread, and more than once."""
        self.budget.remove(self)
        if self.size >= MIB:
            _trimmer.soon()

    def shrink(self, size: int) -> None:
        """Gives back all but `size` bytes."""
        if self.size - size >= MIB:
            _trimmer.soon()
        self.budget.resize(self, max(0, min(size, self.size)))

    def place(self, now: float) -> tuple[int, float]:
        """Work without a ticket is brief and its caller is waiting, so it goes before any priority."""
        if now - self.asked > OVERDUE_S:
            return -len(PRIORITIES) - (self.ticket is None) - 1, self.asked
        if self.ticket is None:
            return -len(PRIORITIES), self.asked
        return -PRIORITIES.index(self.ticket.priority), self.ticket.arrived


class Budget:
    """`limit` bytes that are granted in order, and `reserve` more for any small share that fits.

    A share that is larger than `limit` is granted when next to nothing else is held.
    """

    def __init__(self, limit: int, reserve: int) -> None:
        self.limit, self._reserve = limit, reserve
        self.holding: list[Share] = []
        self._waiting: list[Share] = []
        self._lock = threading.RLock()  # threads release shares, and one process may run several services

    @property
    def held(self) -> int:
        return sum(share.size for share in self.holding)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def remove(self, share: Share) -> None:
        with self._lock:
            self.holding = [other for other in self.holding if other is not share]
            self._waiting = [other for other in self._waiting if other is not share]
            self._grant()

    def resize(self, share: Share, size: int) -> None:
        with self._lock:
            share.size = size
            self._grant()

    def _grant(self) -> None:
        now, blocked = time.monotonic(), False
        in_reserve = sum(share.size for share in self.holding if share.in_reserve)
        free, reserve_free = self.limit - (self.held - in_reserve), self._reserve - in_reserve
        for share in sorted(self._waiting, key=lambda share: share.place(now)):
            if share.size <= min(self._reserve // 2, reserve_free):
                share.in_reserve, reserve_free = True, reserve_free - share.size
            # A share that is over the limit needs all of it, but for the leftovers of shrunk shares.
            elif not blocked and min(share.size, self.limit - self.limit // 16) <= free:
                free -= share.size
            else:
                blocked = True  # later shares may use only the reserve, or this one could starve
                continue
            self._waiting.remove(share)
            if share.granted.set_running_or_notify_cancel():
                self.holding.append(share)
                share.granted.set_result(None)

    async def take(self, size: int, ticket: Ticket | None = None) -> Share:
        with self._lock:
            self._waiting.append(share := Share(size, ticket, self))
            self._grant()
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

    async def run(self, size: int, work: Callable[[], T], threads: Executor | None = None) -> T:
        """Runs `work` in a thread, which keeps its share until it ends, even if the caller leaves."""
        share = await self.take(size)
        running = asyncio.get_running_loop().run_in_executor(threads, work)
        running.add_done_callback(lambda _: share.release())
        return await asyncio.shield(running)


class _Trimmer:
    """glibc keeps freed memory for later use. This gives it back to the system, a little later."""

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
        if gc.get_freeze_count():  # otherwise a collection walks the libraries too, and stalls every request
            gc.collect()  # a traceback can keep a refused body in a cycle
        self._trim(0)


def unmap_large_blocks() -> None:
    """Makes glibc give a large block back as soon as it is freed. Otherwise each thread may keep 64 MiB."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 4 * MIB)


_trimmer = _Trimmer()

BODIES = Budget(256 * MIB, reserve=32 * MIB)  # bodies, from parsing until their pictures are decoded
PICTURES = Budget(192 * MIB, reserve=64 * MIB)  # decoded pictures and frames, on their way to a stage
CODECS = Budget(512 * MIB, reserve=96 * MIB)  # encoders, and decoders of pictures, videos and thumbnails
DOWNLOADS = Budget(512 * MIB, reserve=128 * MIB)  # answers that wait in Ray's object store for their clients
