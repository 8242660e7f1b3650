"""Runs a request again when a process under it dies. Serve does not."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ray.exceptions import RayError, TaskCancelledError
from ray.serve.exceptions import DeploymentUnavailableError

from deployments.ingress.errors import ApiError, cause_of
from deployments.rank_group import GroupLost

T = TypeVar("T")
ATTEMPTS = 3
PAUSE_S = 1  # for Serve to stop routing to the dead replica


async def with_retries(attempt: Callable[[], Awaitable[T]]) -> T:
    for number in range(1, ATTEMPTS + 1):
        try:
            return await attempt()
        except DeploymentUnavailableError:
            raise ApiError(503, "a stage of this model cannot start; /health says why") from None
        except Exception as error:
            cause = cause_of(error)
            if not isinstance(cause, GroupLost | RayError) or isinstance(cause, TaskCancelledError):
                raise
            reason = str(cause) if isinstance(cause, GroupLost) else f"a stage died ({type(cause).__name__})"
        logging.getLogger("ray.serve").warning("Attempt %d of %d failed: %s", number, ATTEMPTS, reason)
        await asyncio.sleep(PAUSE_S)
    raise ApiError(
        500, f"the request crashed {ATTEMPTS} times, last because {reason}; it may need too much memory"
    )
