"""Reads a request's body within a limit, and validates it."""

import asyncio
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from deployments.runtime.errors import ApiError
from deployments.settings.validation import explain
from models.errors import Refused

MAX_BODY_BYTES = 64 * 2**20
_PARSE_ON_THE_LOOP_BYTES = 2**16

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request) -> bytes:
    """FastAPI's `max_body_size` is not used: it answers 413 in plain text, and our clients expect JSON."""
    too_large = ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
    declared = request.headers.get("content-length", "")
    if declared.isdigit() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def read_json(request: Request, model: type[Body]) -> Body:
    """The declared content type is not checked: `curl -d` gets it wrong."""
    return await parse_json(await read_body(request), model)


async def parse_json(body: bytes, model: type[Body]) -> Body:
    body = body.removeprefix(b"\xef\xbb\xbf")
    try:
        if len(body) <= _PARSE_ON_THE_LOOP_BYTES:
            return model.model_validate_json(body)
        return await asyncio.to_thread(model.model_validate_json, body)
    except ValidationError as error:
        raise refusal(error, model) from None


def refusal(error: ValidationError, model: type[BaseModel]) -> Refused:
    fault = error.errors()[0]
    if fault["type"] == "json_invalid":
        return Refused(f"the body must be a JSON object, but it cannot be read: {fault['ctx']['error']}")
    if fault["type"] == "model_type" and not fault["loc"]:
        return Refused("the body must be a JSON object, with each field under its name")
    return Refused(explain(error, model, "field"), str(fault["loc"][0])[:60] if fault["loc"] else None)
