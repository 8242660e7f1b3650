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
    lane: "_Lane"
    asked: float = field(default_factory=time.monotonic)
    granted: Future[None] = field(default_factory=Future)

    def release(self) -> None:
        """May be called from any thread, and more than once."""
        self.lane.remove(self)
        if self.size >= MIB:
            _trimmer.soon()

    def shrink(self, size: int) -> None:
        """Gives back all but `size` bytes."""
        if self.size - size >= MIB:
            _trimmer.soon()
        self.lane.resize(self, max(0, min(size, self.size)))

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

    def resize(self, share: Share, size: int) -> None:
        with self._lock:
            share.size = size
            self._grant()

    def has_room(self, size: int) -> bool:
        return sum(share.size for share in self.holding) + size <= self.limit

    def _grant(self) -> None:
        now = time.monotonic()
        self.waiting.sort(key=lambda share: share.place(now))
        while self.waiting:
            # A share that is over the limit needs the lane to itself, but for leftovers of shrunk shares.
            if not self.has_room(min(self.waiting[0].size, self.limit - self.limit // 16)):
                return
            share = self.waiting.pop(0)
            if share.granted.set_running_or_notify_cancel():
                self.holding.append(share)
                share.granted.set_result(None)


class Budget:
    """`limit` bytes, and `reserve` more for small shares, so that those never wait behind large ones.

    A share that is larger than `limit` is granted when next to nothing else is held.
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
        overflows = not self.small.has_room(size) and self.large.has_room(size) and not self.large.waiting
        is_small = size <= self.small.limit // 2 and not overflows
        share = Share(size, ticket, self.small if is_small else self.large)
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
