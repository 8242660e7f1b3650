"""What Serve's HTTP proxy does for the app, for when it runs without Serve."""

import asyncio
import logging
import uuid

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class ProxyMiddleware:
    """Gives each request an `X-Request-ID`, and cancels it when its client disconnects."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = MutableHeaders(scope=scope).setdefault("x-request-id", str(uuid.uuid4()))
        received: asyncio.Queue[Message] = asyncio.Queue(1)
        answered = False

        async def send_with_id(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("X-Request-ID", request_id)
            else:
                answered = not message.get("more_body", False)
            await send(message)

        async def watch_client() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await received.put(message)
            if not answered:
                cancel.reschedule(0)  # a deadline in the past cancels the request now
            await received.put(message)

        try:
            async with asyncio.timeout(None) as cancel:
                watcher = asyncio.create_task(watch_client())
                try:
                    await self._app(scope, received.get, send_with_id)
                finally:
                    watcher.cancel()
        except Exception as error:
            if answered:  # Starlette raises again after answering 500, and uvicorn would drop the connection
                logging.getLogger("ray.serve").warning("Request %s failed: %r", request_id, error)
            elif not cancel.expired():
                raise
