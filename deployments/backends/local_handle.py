"""Does what Serve's deployment handle does, for an object in this process."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from typing import Any, Self

from deployments.backends.protocol import DeploymentState
from deployments.runtime.errors import StageFailed, as_stage_error
from deployments.runtime.local_worker import LocalWorker
from models.errors import SetupError

_END = object()


class LocalHandle:
    """Owns one replica, which `create` builds. Calls wait for `ready`, and load the replica if need be."""

    def __init__(
        self,
        name: str,
        create: Callable[[LocalWorker], Awaitable[Any]],
        ready: Callable[[], Awaitable[object]],
    ) -> None:
        self._name, self._create, self._ready = name, create, ready
        self._worker = LocalWorker()
        self._replica: Any = None
        self._loading: asyncio.Task[None] | None = None
        self._calls: set[asyncio.Task[Any]] = set()

    @property
    def failure(self) -> Exception | None:
        return self._worker.failure

    async def load(self) -> None:
        """Loads the replica once. If that fails, `failure` says why."""
        self._loading = self._loading or asyncio.create_task(self._load())
        await asyncio.shield(self._loading)

    async def close(self) -> None:
        """Cancels the calls, waits for the work in progress, and drops the weights."""
        calls = list(self._calls)
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, *filter(None, [self._loading]), return_exceptions=True)
        if hasattr(self._replica, "close"):
            await self._replica.close()
        await asyncio.to_thread(self._worker.close)
        self._worker, self._replica, self._loading = LocalWorker(), None, None

    async def state(self) -> DeploymentState:
        if hasattr(self._replica, "check_health"):
            try:
                await self._replica.check_health()
            except Exception as error:
                self._worker.failure = error
        if self.failure:
            return {"status": "failed", "replicas": 0, "error": self._reason()}
        if self._replica is not None:
            return {"status": "ok", "replicas": 1}
        return {"status": "loading" if self._loading else "idle", "replicas": 0}

    def call(self, method: str, *arguments: Any) -> asyncio.Task[Any]:
        async def run() -> Any:
            with _translating_errors():
                return await (await self._invoke(method, arguments))

        return self._start(run())

    def stream(self, method: str, *arguments: Any) -> "LocalStream":
        items: asyncio.Queue[Any] = asyncio.Queue()

        async def run() -> None:
            with _translating_errors():
                async with contextlib.aclosing(await self._invoke(method, arguments)) as generator:
                    async for item in generator:
                        items.put_nowait(item)

        return LocalStream(self._start(run()), items)

    async def _load(self) -> None:
        try:
            self._replica = await self._create(self._worker)
        except Exception as error:
            self._worker.failure = error

    async def _invoke(self, method: str, arguments: Sequence[Any]) -> Any:
        await self._ready()
        await self.load()
        if self.failure:
            raise StageFailed(f"{self._name}: {self._reason()}") from self.failure
        values = [await each if isinstance(each, asyncio.Task) else each for each in arguments]
        return getattr(self._replica, method)(*values)

    def _start(self, call: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(call)
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        # Marks the error as seen. Otherwise asyncio logs it whenever the caller has already left.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    def _reason(self) -> str:
        error = self.failure
        return str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"


class LocalStream:
    def __init__(self, producer: asyncio.Task[None], items: asyncio.Queue[Any]) -> None:
        self._producer, self._items = producer, items
        producer.add_done_callback(lambda _: items.put_nowait(_END))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (item := await self._items.get()) is not _END:
            return item
        self._items.put_nowait(_END)
        self._producer.result()  # raises if the generator did
        raise StopAsyncIteration

    def cancel(self) -> None:
        self._producer.cancel()


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (translated := as_stage_error(error)) is error:
            raise
        raise translated from error
