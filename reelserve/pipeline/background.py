"""An event loop on its own thread, so that blocking calls work even where a loop is already running."""

import asyncio
import atexit
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundLoop:
    """Enters `context` on the loop and waits for that. The context stays open until the loop stops."""

    def __init__(self, context: contextlib.AbstractAsyncContextManager[None]) -> None:
        self._loop, self._stopping = asyncio.new_event_loop(), False
        entered: Future[None] = Future()
        self._main = self._loop.create_task(self._hold(context, entered))
        self._submitted: set[Future[Any]] = set()
        self._exit_error: Exception | None = None
        self._ended = threading.Event()
        threading.Thread(target=self._run, name="reelserve", daemon=True).start()
        try:
            entered.result()
        except BaseException:
            self.stop()
            raise

    def submit(self, function: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> Future[T]:
        if self._stopping:
            raise RuntimeError("the pipeline is closed; create a new one")
        future = asyncio.run_coroutine_threadsafe(function(*arguments), self._loop)
        self._submitted.add(future)
        future.add_done_callback(self._submitted.discard)
        return future

    def request_stop(self) -> None:
        """Does not wait, so it is safe on any thread."""
        if not self._stopping:
            self._stopping = True
            atexit.register(self._ended.wait)  # or Python could exit while this thread is inside torch
            for future in list(self._submitted):
                future.cancel()
            self._loop.call_soon_threadsafe(self._main.cancel)

    def stop(self) -> None:
        self.request_stop()
        self._ended.wait()
        if error := self._exit_error:
            self._exit_error = None
            raise error

    async def _hold(
        self, context: contextlib.AbstractAsyncContextManager[None], entered: Future[None]
    ) -> None:
        try:
            async with context:
                entered.set_result(None)
                await asyncio.Event().wait()
        except Exception as error:
            if entered.done():
                # Only `stop` raises it. After `request_stop` alone, the cause is that Python is exiting.
                self._exit_error = error
                return
            entered.set_exception(error)
            await asyncio.Event().wait()  # the loop must outlive the caller's `request_stop`

    def _run(self) -> None:
        try:
            # On exit, the runner cancels the remaining tasks and closes the loop.
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(asyncio.wait([self._main]))
        finally:
            self._ended.set()
