"""Describes routes' bodies and answers for `/openapi.json`. Nothing here changes what a route sends."""

from typing import Any

from pydantic import BaseModel

Responses = dict[int | str, dict[str, Any]]

_REFUSED, _FAILED = "The request was refused", "The service failed, or the deadline passed"


def openapi_body(model: type[BaseModel], *media_types: str) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body."""
    content = {kind: {"schema": _schema(model)} for kind in media_types or ("application/json",)}
    return {"requestBody": {"required": True, "content": content}}


def errors(model: type[BaseModel]) -> Responses:
    """Declaring 4XX also removes FastAPI's 422, which this service never sends."""
    return {"4XX": {"model": model, "description": _REFUSED}, "5XX": {"model": model, "description": _FAILED}}


def file_answer(*media_types: str) -> Responses:
    content = {kind: {"schema": {"type": "string", "format": "binary"}} for kind in media_types}
    return {200: {"content": content}, 206: {"content": content, "description": "The part that Range names"}}


def event_answer(event: type[BaseModel], error: type[BaseModel]) -> Responses:
    """Server-sent events whose data is `event` as JSON. A refusal comes before them, as plain JSON."""
    data = {"type": "string", "contentMediaType": "application/json", "contentSchema": _schema(event)}
    item = {"type": "object", "properties": {"data": data}}
    # Given a model, FastAPI would list the error under the route's own media type.
    as_json = {"application/json": {"schema": {"$ref": f"#/components/schemas/{error.__name__}"}}}
    return {
        200: {"content": {"text/event-stream": {"itemSchema": item}}},
        "4XX": {"content": as_json, "description": _REFUSED},
        "5XX": {"content": as_json, "description": _FAILED},
    }


def _schema(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema()
    return _inline(schema, schema)


def _inline(node: Any, root: dict[str, Any]) -> Any:
    """References to `$defs` would dangle inside the OpenAPI document."""
    if isinstance(node, list):
        return [_inline(item, root) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return _inline(root["$defs"][node["$ref"].rpartition("/")[2]], root)
    return {key: _inline(value, root) for key, value in node.items() if key != "$defs"}
