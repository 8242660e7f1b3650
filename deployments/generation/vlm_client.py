"""The served VLMs, as the ingress sees them."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from ray.serve.handle import DeploymentHandle

from deployments.generation.retries import with_retries
from deployments.ingress import chat_media as messages
from deployments.ingress.body import MAX_BODY_BYTES
from deployments.ingress.middleware.errors import ApiError, cause_of
from deployments.ingress.schemas import chat as fields
from deployments.media import pictures, videos
from deployments.planning.served_vlms import ServedVlm
from models.errors import SetupError
from models.vlm.chat import Chat, Reply

T = TypeVar("T")


class VlmClient:
    def __init__(self, model: ServedVlm, handle: DeploymentHandle, failures: dict[str, str]) -> None:
        self.model, self._handle, self._failures = model, handle, failures

    async def call(self, method: str, *arguments: Any) -> Any:
        async def attempt() -> Any:
            response = getattr(self._handle, method).remote(*arguments)
            try:
                return await response
            except BaseException:
                response.cancel()
                raise

        return await self._watched(attempt)

    async def stream(self, chat: Chat) -> tuple[Reply, Any]:
        """The first piece, so that a refusal comes before the headers; and the rest, to iterate or cancel."""

        async def attempt() -> tuple[Reply, Any]:
            pieces = self._handle.options(stream=True).stream.remote(chat)
            try:
                return await anext(pieces), pieces
            except BaseException:
                pieces.cancel()
                raise

        return await self._watched(attempt)

    async def _watched(self, attempt: Callable[[], Awaitable[T]]) -> T:
        try:
            result = await with_retries(attempt)
        except Exception as error:
            if isinstance(cause_of(error), SetupError):
                self._failures[self._handle.deployment_name] = str(cause_of(error))
            raise
        self._failures.pop(self._handle.deployment_name, None)
        return result


class VlmClients:
    def __init__(self, models: Sequence[ServedVlm], handles: Sequence[DeploymentHandle]) -> None:
        served = list(zip(models, handles, strict=False))  # with `vlm: null` there is a handle to spare
        self.failures: dict[str, str] = {}  # by deployment: why its model last failed to load
        self.deployments = [handle.deployment_name for _, handle in served]
        self.descriptions = [_describe(model) for model in models]
        self.clients = {model.name: VlmClient(model, handle, self.failures) for model, handle in served}

    def find(self, name: str | None) -> VlmClient:
        """The first is the default."""
        for client in self.clients.values():
            if name is None or name in (client.model.name, client.model.source):
                return client
        served = ", ".join(self.clients) or "none, because the configuration has vlm: null"
        message = f"there is no vision-language model{f' {name!r}' if name else ''}; served: {served}"
        raise ApiError(404, message, param="model", code="model_not_found")


def _describe(model: ServedVlm) -> dict[str, Any]:
    """Its entry in `/v1/models`. As configured: the checkpoint is not read until first use."""
    settings = model.settings
    return {
        "id": model.name,
        "family": "vlm",
        "revision": settings.revision,
        "dtype": settings.dtype,
        "reason": model.reason,
        "tasks": ["chat", "score"],
        "grid": None,
        "defaults": {"detail": "auto", "fps": settings.video_fps},
        "limits": {
            "max_context": settings.max_context,
            "messages": fields.MAX_MESSAGES,
            "text_characters": fields.MAX_TEXT_CHARACTERS,
            "media": fields.MAX_MEDIA,
            "picture_pixels": pictures.MAX_PIXELS,
            "frame_pixels": videos.MAX_FRAME_PIXELS,
            "video_seconds": videos.MAX_SECONDS,
            "frames_shown": settings.max_frames,
            "pixels_shown": messages.MAX_PIXELS_SHOWN,
            "body_bytes": MAX_BODY_BYTES,
        },
    }
