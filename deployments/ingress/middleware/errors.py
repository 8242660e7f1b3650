"""Turns exceptions into JSON error responses, without tracebacks."""

import errno
import logging

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from deployments.runtime.errors import ApiError, CallCancelled, UnexpectedStageError, summary
from deployments.settings.validation import sentence
from models.errors import GenerationError, Refused, SetupError

logger = logging.getLogger("ray.serve")

CLIENT_LEFT = 499  # the status that Serve's proxy logs for a disconnect

# These routes answer {"error": "text"}. The others use OpenAI's error object.
_PLAIN_ERROR_ROUTES = ("/health", "/v1/clips")


def as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case Refused():
            return ApiError(400, str(error), param=error.param)
        case RequestValidationError():
            fault = error.errors()[0]
            name = str(fault["loc"][-1])
            return ApiError(400, sentence(name, [fault]), param=name)
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=dict(error.headers or {}))
        case GenerationError() | SetupError():
            return ApiError(500, str(error))
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EFBIG):
            return ApiError(
                500, f"there is no room on the service's disk: {error.strerror}", code="disk_full"
            )
        case ClientDisconnect():
            return ApiError(CLIENT_LEFT, "the client left before the body had arrived")
        case CallCancelled():
            return ApiError(CLIENT_LEFT, "the request was cancelled", code="generation_failed")
    logger.error("A request failed", exc_info=error)
    reason = error if isinstance(error, UnexpectedStageError) else summary(error)
    return ApiError(500, f"the service failed: {reason}")


def openai_error(error: ApiError) -> dict[str, object]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": printable(error), "type": kind, "param": error.param, "code": error.code}}


def route_prefix(scope: Scope) -> str:
    return scope.get("root_path", "").rstrip("/")


def route_path(scope: Scope) -> str:
    """The path that routes are matched against."""
    prefix, path = route_prefix(scope), scope["path"]
    return path.removeprefix(prefix) if path.startswith(f"{prefix}/") else path


def error_response(scope: Scope, error: ApiError) -> JSONResponse:
    plain = route_path(scope).startswith(_PLAIN_ERROR_ROUTES)
    return JSONResponse(
        {"error": printable(error)} if plain else openai_error(error), error.status, error.headers
    )


def add_error_handlers(app: FastAPI) -> None:
    async def answer(request: Request, raised: Exception) -> JSONResponse:
        if isinstance(raised, HTTPException) and raised.status_code in (404, 405):  # from the router
            route = f"{request.method} {route_path(request.scope)[:200]}"
            raised.detail = f"{route} is not supported; /openapi.json lists the routes of this service"
        return error_response(request.scope, as_api_error(raised))

    # Starlette raises an error again after the handler for `Exception`, so list the expected kinds too.
    ours = ApiError, Refused, GenerationError, SetupError, UnexpectedStageError
    for kind in (*ours, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, answer)


def printable(error: ApiError) -> str:
    return str(error).encode(errors="replace").decode()
