"""Turns failures into HTTP answers. None carries a traceback."""

import logging

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from ray.exceptions import RayTaskError
from starlette.exceptions import HTTPException

from models.errors import GenerationError, Refused, SetupError

logger = logging.getLogger("ray.serve")

_OWN_SHAPE = ("/health", "/v1/clips")  # the other routes answer as OpenAI does


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers


def cause_of(error: BaseException) -> BaseException:
    """What a deployment raised, out of Ray's wrappers."""
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


def as_api_error(error: BaseException) -> ApiError:
    error = cause_of(error)
    match error:
        case ApiError():
            return error
        case Refused():
            return ApiError(400, str(error), param=error.param)
        case RequestValidationError():
            fault = error.errors()[0]
            return ApiError(400, f"{fault['loc'][-1]}: {fault['msg']}", param=str(fault["loc"][-1]))
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=dict(error.headers or {}))
        case GenerationError() | SetupError():
            return ApiError(500, str(error))
    logger.error("A request failed", exc_info=error)
    summary = str(error).strip().partition("\n")[0][:300]
    return ApiError(500, f"the service failed: {type(error).__name__}: {summary}")


def openai_error(error: ApiError) -> dict[str, object]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": _printable(error), "type": kind, "param": error.param, "code": error.code}}


def add_error_handlers(app: FastAPI) -> None:
    async def answer(request: Request, raised: Exception) -> JSONResponse:
        error = as_api_error(raised)
        own = request.url.path.startswith(_OWN_SHAPE)
        body = {"error": _printable(error)} if own else openai_error(error)
        return JSONResponse(body, error.status, error.headers)

    # Starlette raises again after the handler for Exception, so the expected kinds are listed too.
    expected = ApiError, Refused, GenerationError, RayTaskError, RequestValidationError, HTTPException
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, answer)


def _printable(error: ApiError) -> str:
    return str(error).encode(errors="replace").decode()
