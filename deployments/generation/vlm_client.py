"""Calls the Vlm deployments, with retries."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from deployments.backends.protocol import Backend, Handle, Stream
from deployments.generation.retries import Retrier
from deployments.planning.served_vlms import ServedVlm
from deployments.runtime.errors import ApiError, EngineFailed
from models.errors import SetupError
from models.vlm.chat import ChatOutput, ChatRequest

T = TypeVar("T")


class VlmClient:
    def __init__(self, model: ServedVlm, handle: Handle, retrier: Retrier) -> None:
        self.model, self._handle, self._retrier = model, handle, retrier
        self.load_error: str | None = None  # set while its replica runs but cannot load, or reach, the model

    async def call(self, method: str, *arguments: Any) -> Any:
        async def attempt() -> Any:
            call = self._handle.call(method, *arguments)
            try:
                return await call
            except BaseException:
                call.cancel()
                raise

        return await self._with_retries(attempt)

    async def stream(self, chat: ChatRequest) -> tuple[ChatOutput, Stream]:
        """Returns the first piece and the rest. Waiting for the first lets a refusal set the HTTP status."""

        async def attempt() -> tuple[ChatOutput, Stream]:
            pieces = self._handle.stream("stream", chat)
            try:
                return await anext(pieces), pieces
            except BaseException:
                pieces.cancel()
                raise

        return await self._with_retries(attempt)

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        try:
            result = await self._retrier.run(attempt)
        except SetupError as error:
            self.load_error = str(error)
            raise
        except EngineFailed as error:
            self.load_error = str(error) if error.down else None
            raise ApiError(error.status, str(error), code="engine_failed") from None
        self.load_error = None
        return result


class VlmClients:
    def __init__(self, models: Sequence[ServedVlm], backend: Backend, retrier: Retrier) -> None:
        self.clients = {vlm.name: VlmClient(vlm, backend.handle(vlm.deployment), retrier) for vlm in models}

    def find(self, name: str | None) -> VlmClient:
        """The first is the default. A name that none has may be a `source`."""
        if name in self.clients:
            return self.clients[name]
        for client in self.clients.values():
            if name is None or name == client.model.source:
                return client
        served = ", ".join(self.clients) or "none, because the configuration has vlm: null"
        message = f"there is no vision-language model{f' {name!r}' if name else ''}; served: {served}"
        raise ApiError(404, message, param="model", code="model_not_found")
