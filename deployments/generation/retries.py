"""Runs a request again when a process under it dies, or is short of memory for a moment. Serve does not."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ray.exceptions import OwnerDiedError, RayError, TaskCancelledError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException, ReplicaUnavailableError

from deployments.denoiser.rank_group import RankGroupLost
from deployments.ingress.middleware.errors import ApiError, cause_of
from deployments.runtime import metrics
from models.errors import OutOfMemory

logger = logging.getLogger("ray.serve")

T = TypeVar("T")
ATTEMPTS = 3
PAUSE_S = 1  # for Serve to stop routing to the dead replica
# Memory is planned, so a shortage is most likely a neighbour's doing. These are the waits for it to pass.
SHORTAGE_PAUSES_S = (1, 5)

# Last attempts take turns, so that a request that crashes its stage cannot use up another's.
_last_chance = asyncio.Lock()


class DiedWhileQueued(Exception):
    """The replica died while this request waited its turn there, so the request is not to blame."""


class StageFailed(ApiError):
    def __init__(self, reason: str = "/health says why") -> None:
        super().__init__(503, f"a stage of this model cannot start: {reason}", code="stage_failed")


def crash_reason(error: BaseException) -> str | None:
    """None if the error is the request's own, which another attempt would repeat."""
    cause = cause_of(error)
    if isinstance(cause, RankGroupLost):
        return str(cause)
    if isinstance(cause, RayServeException) and isinstance(cause.__cause__, RayError):
        cause = cause.__cause__  # how Serve reports the death of the stage before
    if isinstance(cause, RayError | ReplicaUnavailableError) and not isinstance(cause, TaskCancelledError):
        return f"a stage died ({type(cause).__name__})"
    return None


async def with_retries(attempt: Callable[[], Awaitable[T]], *, can_shrink: bool = False) -> T:
    """A batch that `can_shrink` is not tried again for want of memory: its caller halves it."""
    crashes, pauses = 0, [] if can_shrink else list(SHORTAGE_PAUSES_S)
    while True:
        try:
            async with _last_chance if crashes == ATTEMPTS - 1 else contextlib.nullcontext():
                return await attempt()
        except DeploymentUnavailableError:
            raise StageFailed from None
        except Exception as error:
            pause: float = PAUSE_S
            # Ray drops an object when the actor that created it exits; that is not this request's fault.
            if isinstance(cause_of(error), DiedWhileQueued | OwnerDiedError):
                cause = "displaced"
            elif reason := crash_reason(error):
                cause, crashes = (
                    "rank" if isinstance(cause_of(error), RankGroupLost) else "replica",
                    crashes + 1,
                )
                logger.warning("Attempt %d of %d failed: %s", crashes, ATTEMPTS, reason)
            elif isinstance(cause_of(error), OutOfMemory) and pauses:
                cause, pause = "memory", pauses.pop(0)
            else:
                raise
        if crashes == ATTEMPTS:
            message = f"the request crashed {ATTEMPTS} times, last because {reason}"
            raise ApiError(500, f"{message}; it may need too much memory", code="crashed")
        metrics.RETRIES.record(cause=cause)
        await asyncio.sleep(pause)
