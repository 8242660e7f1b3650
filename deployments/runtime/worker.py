"""What the processes that hold weights have in common."""

import asyncio
import contextlib
import gc
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from models.errors import DeviceFailed

T = TypeVar("T")

STAGE_OPTIONS: dict[str, Any] = {
    # One running and one ready to run. The rest wait in the caller, free to go to a new replica.
    "max_ongoing_requests": 2,
    "max_constructor_retry_count": 2,
    "health_check_period_s": 0.5,  # how soon /health learns of a death
    # A replica that is scaled away finishes what it has: up to two clips, of up to an hour each.
    "graceful_shutdown_timeout_s": 2 * 3600,
}


class Worker:
    """One thread for tensor work, which keeps the event loop free for health checks and cancels.

    Serve frees a cancelled call's slot while its thread runs on; here the next call waits for it.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "tensors")

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(function, *arguments))
        except DeviceFailed:
            logging.getLogger("ray.serve").exception("Exiting, so that Serve replaces this process")
            os._exit(1)

    def run_later(self, function: Callable[[], object]) -> None:
        """For cleaning up, which must happen even when the caller is being cancelled."""
        self._thread.submit(function)


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Importing torch makes many objects that live for ever. The collector need not keep walking them."""
    gc.disable()
    try:
        yield
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()
