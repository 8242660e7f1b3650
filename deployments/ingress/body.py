"""Reads a request's body within the memory budget, and validates it."""

import asyncio
from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from deployments.ingress.json_values import check_value_count
from deployments.ingress.uploads import SMALL_BODY_BYTES, Uploads
from deployments.runtime.budgets import BODIES
from deployments.settings.validation import explain
from models.errors import Refused

_COPIES = 5  # of a body: itself, its text, the base64 in it, that decoded, and one while converting
_SHARE = "reelserve.body_share"

Body = TypeVar("Body", bound=BaseModel)


async def read_body(request: Request) -> bytes:
    """The body counts against the budget until the request ends, or until `forget_body`."""
    uploads: Uploads = request.app.state.uploads if "app" in request.scope else Uploads()
    async with uploads.receive(request) as body:
        if isinstance(body, bytes):
            return body
        task = asyncio.current_task()
        assert task is not None
        share = request.scope[_SHARE] = await BODIES.take(_COPIES * body.tell())
        task.add_done_callback(lambda _: share.release())
        body.seek(0)
        return await asyncio.to_thread(body.read)


def forget_body(request: Request) -> None:
    """Frees the body's budget. Call it once nothing refers to the fields that may be large."""
    if share := request.scope.get(_SHARE):
        share.release()


def forget_media(request: Request, characters: int) -> None:
    """Frees the budget of that much of the body's text. Call it once nothing refers to the text."""
    if share := request.scope.get(_SHARE):
        share.shrink(share.size - _COPIES * characters)


async def read_json(request: Request, model: type[Body]) -> Body:
    """The declared content type is not checked: `curl -d` gets it wrong."""
    return await parse_json(await read_body(request), model)


async def parse_json(body: bytes, model: type[Body]) -> Body:
    if len(body) <= SMALL_BODY_BYTES:
        return _parse(body, model)
    return await asyncio.to_thread(_parse, body, model)


def _parse(body: bytes, model: type[Body]) -> Body:
    check_value_count(body)
    try:
        return model.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise refusal(error, model) from None


def refusal(error: ValidationError, model: type[BaseModel]) -> Refused:
    fault = error.errors(include_url=False, include_input=False)[0]
    if fault["type"] == "json_invalid":
        return Refused(f"the body must be a JSON object, but it cannot be read: {fault['ctx']['error']}")
    if fault["type"] == "model_type" and not fault["loc"]:
        return Refused("the body must be a JSON object, with each field under its name")
    return Refused(explain(error, model, "field"), str(fault["loc"][0])[:60] if fault["loc"] else None)
