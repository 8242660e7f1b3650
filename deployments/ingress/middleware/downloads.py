"""Back-pressure for large answers on Ray Serve, whose `send` never waits.

Serve queues an answer in the replica, and then passes it through Ray's object store to the proxy, however
slowly the client reads. The first queue is bounded by waiting until Serve has taken each chunk, and the
second by `DOWNLOADS`.
"""

import asyncio
import contextlib
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.ingress.middleware.disconnects import BEHIND_PROXY
from deployments.runtime.budgets import DOWNLOADS, MIB, Share

LARGE_BYTES = MIB
# Nothing can close a stalled client's connection from here. After this long its answer stops counting, so
# that others get their turn; Ray moves what is left of it to the disk when the object store is full.
DELIVERY_S = 20


class _Chunk(dict[str, Any]):
    """A message that tells when Serve pickles it for the proxy. The proxy gets a plain dict."""

    def __init__(self, message: Message) -> None:
        super().__init__(message)
        self.taken, self._loop = asyncio.Event(), asyncio.get_running_loop()

    def __reduce__(self) -> tuple[Any, ...]:
        self._loop.call_soon_threadsafe(self.taken.set)
        return dict, (dict(self),)


class DownloadMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] == "HEAD" or not scope.get(BEHIND_PROXY):
            return await self._app(scope, receive, send)
        share: Share | None = None

        async def paced(message: Message) -> None:
            nonlocal share
            if message["type"] == "http.response.start":
                length = int(Headers(raw=message["headers"]).get("content-length", 0))
                share = await DOWNLOADS.take(length) if length >= LARGE_BYTES else None
            if not (share and message.get("body")):
                return await send(message)
            # The proxy waits for the client only before a write, so the answer ends with an empty one.
            await send(chunk := _Chunk({**message, "more_body": True}))
            await chunk.taken.wait()
            if not message.get("more_body"):
                await send({"type": "http.response.body"})

        try:
            await self._app(scope, receive, paced)
            if share:
                await _until_delivered(receive)
        finally:
            if share:
                share.release()


async def _until_delivered(receive: Receive) -> None:
    """The proxy reports a disconnect once it has written the whole answer."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(DELIVERY_S):
            while (await receive())["type"] != "http.disconnect":
                pass
