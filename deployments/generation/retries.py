"""Runs a stage again when it dies or briefly runs out of memory. Serve does not retry by itself."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeVar

from deployments.runtime import metrics
from deployments.runtime.errors import ApiError, DiedWhileQueued, RankGroupLost, StageCrashed
from models.errors import OutOfMemory

logger = logging.getLogger("ray.serve")

T = TypeVar("T")
ATTEMPTS = 3  # that may crash at one and the same point
ATTEMPTS_WITHOUT_PROGRESS = 10  # that may crash anywhere, with none getting further than those before
PAUSE_S = 1  # gives Serve time to stop routing to the dead replica
# Memory is planned, so running out usually means that another process took some. Wait for it to pass.
OUT_OF_MEMORY_PAUSES_S = (1, 5)


class Crashes:
    """Tells a request that crashes its stage from one that was only unlucky.

    A point is a number that grows as an attempt advances. Getting past one forgives the crashes there.
    """

    def __init__(self) -> None:
        self._point = self._furthest = self._without_progress = 0
        self._at: Counter[int] = Counter()
        self.on_forgiven: Callable[[], object] = lambda: None

    def reach(self, point: int) -> None:
        self._point = point
        if point > self._furthest:
            self._furthest, self._without_progress = point, 0
        if self._at and min(self._at) < point:
            self._at = Counter({at: count for at, count in self._at.items() if at >= point})
            if not self.last_attempt:
                self.on_forgiven()

    @property
    def last_attempt(self) -> bool:
        return ATTEMPTS - 1 in self._at.values()

    def count(self, error: StageCrashed) -> None:
        """Raises `ApiError` if this was one crash too many."""
        self._at[self._point] += 1
        self._without_progress += 1
        here = self._at[self._point]
        logger.warning("Attempt %d of %d failed: %s", here, ATTEMPTS, error)
        if here >= ATTEMPTS or self._without_progress >= ATTEMPTS_WITHOUT_PROGRESS:
            times = ATTEMPTS if here >= ATTEMPTS else self._without_progress
            message = f"the request crashed {times} times, last because {error}"
            raise ApiError(500, f"{message}; it may need too much memory", code="crashed") from None

    def after_batch(self) -> "Crashes":
        """The count for one item of a batch that has just crashed, and will now run alone."""
        alone = Crashes()
        alone._at, alone._furthest = self._at.copy(), self._furthest
        return alone


class BatchCrashed(Exception):
    """Any item may be the cause, so the caller runs each alone, with `Crashes.after_batch`."""


class Retrier:
    def __init__(self, record: metrics.Record) -> None:
        self._record = record
        # Last attempts run one at a time, so that a request that crashes its stage cannot use up another's.
        self._last_attempt = asyncio.Lock()

    async def run(
        self, attempt: Callable[[], Awaitable[T]], crashes: Crashes | None = None, *, is_batch: bool = False
    ) -> T:
        """A batch is not retried after a crash or a lack of memory, because its caller splits it."""
        crashes, pauses = crashes or Crashes(), [] if is_batch else list(OUT_OF_MEMORY_PAUSES_S)
        while True:
            pause: float = PAUSE_S
            try:
                return await self._attempt(attempt, crashes)
            except DiedWhileQueued:
                cause = "displaced"
            except StageCrashed as error:
                cause = "rank" if isinstance(error, RankGroupLost) else "replica"
                crashes.count(error)
            except OutOfMemory:
                if not pauses:
                    raise
                cause, pause = "memory", pauses.pop(0)
            self._record(metrics.RETRIES, cause=cause)
            await asyncio.sleep(pause)
            if is_batch and cause != "displaced":
                raise BatchCrashed

    async def _attempt(self, attempt: Callable[[], Awaitable[T]], crashes: Crashes) -> T:
        with contextlib.ExitStack() as held:
            if crashes.last_attempt:
                await self._last_attempt.acquire()
                held.callback(self._last_attempt.release)
                crashes.on_forgiven = held.close  # the rest of a long clip must hold up nobody
            return await attempt()
