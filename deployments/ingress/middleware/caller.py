"""Middleware for the `/v1` routes: checks the API key, applies the deadline, and adds `Retry-After`."""

import asyncio
import json
import math
from dataclasses import dataclass

from fastapi import Request
from fastapi.sse import format_sse_event
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deployments.generation.admission import RETRY_AFTER_S
from deployments.ingress.middleware.api_keys import ApiKeys
from deployments.ingress.middleware.errors import error_response, openai_error, route_path
from deployments.runtime.errors import ApiError, deadline_error
from deployments.tenants.tenant import Tenant

DEADLINE_HEADER = "X-Deadline-Seconds"
MAX_UPLOAD_S = 3600


@dataclass(frozen=True)
class Caller:
    tenant: Tenant
    request_id: str
    deadline_s: float

    @property
    def owner(self) -> str:
        """New results are stored under it."""
        return self.tenant.owner

    @property
    def owners(self) -> tuple[str, ...]:
        """Results that are stored under any of them are the caller's."""
        return self.tenant.owners


def caller_of(request: Request) -> Caller:
    return request.scope["reelserve.caller"]


class CallerMiddleware:
    """ASGI middleware. A bad key or deadline is refused before the body is read."""

    def __init__(self, app: ASGIApp, keys: ApiKeys, deadline_s: float) -> None:
        self._app, self._keys, self._deadline_s = app, keys, deadline_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not route_path(scope).startswith("/v1"):
            return await self._app(scope, receive, send)
        request = Request(scope)
        try:
            caller = scope["reelserve.caller"] = self._identify(request)
        except ApiError as error:
            return await error_response(scope, error)(scope, receive, send)
        if request.method != "POST":
            seconds = None  # a download, or watching a job, may take as long as it likes
        elif route_path(scope).startswith(("/v1/videos", "/v1/images/jobs")):
            seconds = min(self._deadline_s, MAX_UPLOAD_S)  # limits the upload; the header limits the job
        else:
            seconds = caller.deadline_s
        await self._answer(scope, receive, send, seconds)

    def _identify(self, request: Request) -> Caller:
        tenant = self._keys.tenant(request.headers.get("authorization", ""))
        try:
            seconds = float(request.headers.get(DEADLINE_HEADER, self._deadline_s))
        except ValueError:
            seconds = math.nan
        if not 0 < seconds <= self._deadline_s:
            raise ApiError(400, f"{DEADLINE_HEADER} must be above 0 and at most {self._deadline_s:g}")
        return Caller(tenant, request.headers.get("x-request-id", "")[:200], seconds)

    async def _answer(self, scope: Scope, receive: Receive, send: Send, seconds: float | None) -> None:
        sent: MutableHeaders | None = None

        async def sending(message: Message) -> None:
            nonlocal sent
            if message["type"] == "http.response.start":
                sent = MutableHeaders(scope=message)
                if message["status"] in (429, 503):
                    sent.setdefault("Retry-After", str(RETRY_AFTER_S))
            await send(message)

        try:
            async with asyncio.timeout(seconds) as timer:
                await self._app(scope, receive, sending)
        except TimeoutError:
            if not (timer.expired() and seconds):
                raise
            if sent is None:
                await error_response(scope, deadline_error(seconds))(scope, receive, send)
            elif sent.get("content-type", "").startswith("text/event-stream"):
                last = format_sse_event(data_str=json.dumps(openai_error(deadline_error(seconds))))
                await send({"type": "http.response.body", "body": last})
            else:
                raise
