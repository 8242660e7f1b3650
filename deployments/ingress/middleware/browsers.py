"""Keeps other sites' pages from using the service through a visitor's browser, and gives listed ones CORS."""

import functools
import ipaddress
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.ingress.middleware.errors import error_response
from deployments.runtime.errors import ApiError
from deployments.settings.service import Settings

EXPOSED_HEADERS = (
    *("X-Request-ID", "Retry-After", "X-Should-Retry", "OpenAI-Poll-After-Ms", "WWW-Authenticate"),
    *("Accept-Ranges", "Content-Range", "Content-Disposition", "ETag"),
)
_LOCAL_NAMES = "localhost", "*.localhost"
# PowerShell and uptime monitors also begin their User-Agent with "Mozilla/".
_BROWSER_AGENT = re.compile(r"Mozilla/(?!.*(PowerShell|compatible;))")
# Values of Sec-Fetch-Dest for a link or an embedded result, which the other site's scripts cannot read.
_ONLY_SHOWN = "document", "iframe", "image", "video", "audio"


def add_browser_rules(app: FastAPI, settings: Settings, has_keys: bool) -> None:
    """Keys keep other sites out by themselves, because a browser never adds one to a request."""
    origins, hosts = settings.cors_origins, settings.allowed_hosts
    build_stack = app.build_middleware_stack

    def with_rules() -> ASGIApp:
        stack = build_stack()
        if hosts or not has_keys:
            stack = _Check(stack, functools.partial(_check_host, [*_LOCAL_NAMES, *hosts]))
        if origins:
            stack = CORSMiddleware(
                stack,
                allow_origins=origins,
                allow_methods=("GET", "HEAD", "POST", "DELETE"),
                allow_headers=("*",),
                allow_private_network=True,
                expose_headers=EXPOSED_HEADERS,
            )
        return _Check(stack, functools.partial(_check_origin, origins, has_keys))

    # `add_middleware` would put them inside the handler that answers 500, which would lack CORS headers.
    app.build_middleware_stack = with_rules  # type: ignore[method-assign]


class _Check:
    """ASGI middleware that answers with the error that `check` raises, before the body is read."""

    def __init__(self, app: ASGIApp, check: Callable[[Headers], None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                self._check(Headers(scope=scope))
            except ApiError as error:
                return await error_response(scope, error)(scope, receive, send)
        await self._app(scope, receive, send)


def _check_origin(listed: Sequence[str], has_keys: bool, headers: Headers) -> None:
    origin, is_preflight = headers.get("origin"), "access-control-request-method" in headers
    if "*" in listed or origin in listed or (has_keys and not is_preflight) or not _is_cross_site(headers):
        return
    page = origin[:200] if origin else "another site"
    message = f"a page from {page} may not call this service; add it to cors_origins in the configuration"
    raise ApiError(403, message, code="origin_not_allowed")


def _is_cross_site(headers: Headers) -> bool:
    origin, site = headers.get("origin"), headers.get("sec-fetch-site")
    if site == "same-origin":  # the browser's own word, which holds even if a proxy has rewritten Host
        return False
    if origin is None:
        return site in ("cross-site", "same-site") and headers.get("sec-fetch-dest") not in _ONLY_SHOWN
    return origin.partition("://")[2].lower() != headers.get("host", "").lower()


def _check_host(patterns: Sequence[str], headers: Headers) -> None:
    """Stops DNS rebinding, in which a site points its own name at this service to become the same origin."""
    name = re.sub(r"\.?(:\d*)?$", "", headers.get("host", "").lower())
    if _is_browser(headers) and not _is_address(name) and not any(fnmatchcase(name, p) for p in patterns):
        message = (
            f"a browser may not reach this service by the name {name[:200]}; "
            "add it to allowed_hosts in the configuration, or use localhost or an IP address"
        )
        raise ApiError(403, message, code="host_not_allowed")


def _is_browser(headers: Headers) -> bool:
    """On plain http a page's GET to its own origin has neither header, so User-Agent has to tell.

    Sec-Fetch-Mode is no sign of a browser: Node's fetch sends it.
    """
    marked = "origin" in headers or "sec-fetch-site" in headers
    return marked or bool(_BROWSER_AGENT.match(headers.get("user-agent", "")))


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True
