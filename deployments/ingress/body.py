"""Reads a request's body within a limit, and validates it."""

import asyncio
from typing import Any, TypeVar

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
    path = error.errors()[0]["loc"]
    message = explain(error, model, "field")
    if error.errors()[0]["type"] in ("json_invalid", "model_type") and not path:
        message = f"the body must be a JSON object. {message}"
    return Refused(message, str(path[0])[:60] if path else None)


def openapi_body(model: type[BaseModel], *media_types: str) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body."""
    schema = model.model_json_schema()
    content = {kind: {"schema": _inline(schema, schema)} for kind in media_types or ("application/json",)}
    return {"requestBody": {"required": True, "content": content}}


def _inline(node: Any, root: dict[str, Any]) -> Any:
    """References to `$defs` would dangle inside the OpenAPI document."""
    if isinstance(node, list):
        return [_inline(item, root) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inline(root["$defs"][node["$ref"].rpartition("/")[2]], root)
    return {key: _inline(value, root) for key, value in node.items() if key != "$defs"}
