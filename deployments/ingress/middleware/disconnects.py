"""On Ray Serve, reports a client that has left as ASGI's disconnect, and never as an error."""

from ray.exceptions import RayError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.runtime.ray_private import is_behind_serve_proxy

BEHIND_PROXY = "reelserve.behind_proxy"  # in the scope; only the unwrapped `receive` can tell


class DisconnectMiddleware:
    """Serve's `receive` is a Ray call to the proxy. It raises if Ray cancels it, or if the proxy dies."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not is_behind_serve_proxy(receive):
            return await self._app(scope, receive, send)
        scope[BEHIND_PROXY], left = True, False

        async def receiving() -> Message:
            nonlocal left
            try:
                if not left:
                    return await receive()
            except RayError:
                left = True
            return {"type": "http.disconnect"}

        await self._app(scope, receiving, send)
