"""Runs a request again when a stage dies or briefly runs out of memory. Serve does not retry by itself."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from deployments.runtime import metrics
from deployments.runtime.errors import ApiError, DiedWhileQueued, RankGroupLost, StageCrashed
from models.errors import OutOfMemory

logger = logging.getLogger("ray.serve")

T = TypeVar("T")
ATTEMPTS = 3
PAUSE_S = 1  # gives Serve time to stop routing to the dead replica
# Memory is planned, so running out usually means that another process took some. Wait for it to pass.
OUT_OF_MEMORY_PAUSES_S = (1, 5)


class Retrier:
    def __init__(self, record: metrics.Record) -> None:
        self._record = record
        # Last attempts run one at a time, so that a request that crashes its stage cannot use up another's.
        self._last_attempt = asyncio.Lock()

    async def run(self, attempt: Callable[[], Awaitable[T]], *, can_shrink: bool = False) -> T:
        """A batch that `can_shrink` is not retried when memory runs out, because its caller halves it."""
        crashes, pauses = 0, [] if can_shrink else list(OUT_OF_MEMORY_PAUSES_S)
        while True:
            pause: float = PAUSE_S
            try:
                async with self._last_attempt if crashes == ATTEMPTS - 1 else contextlib.nullcontext():
                    return await attempt()
            except DiedWhileQueued:
                cause = "displaced"
            except StageCrashed as error:
                cause, crashes = "rank" if isinstance(error, RankGroupLost) else "replica", crashes + 1
                logger.warning("Attempt %d of %d failed: %s", crashes, ATTEMPTS, error)
                if crashes == ATTEMPTS:
                    message = f"the request crashed {ATTEMPTS} times, last because {error}"
                    raise ApiError(500, f"{message}; it may need too much memory", code="crashed") from None
            except OutOfMemory:
                if not pauses:
                    raise
                cause, pause = "memory", pauses.pop(0)
            self._record(metrics.RETRIES, cause=cause)
            await asyncio.sleep(pause)
