"""Reads a generation request's body, which may be JSON, a multipart form or a URL-encoded form."""

import asyncio
import functools
import re
import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, TypeVar

from fastapi import Request
from pydantic import ValidationError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from deployments.generation.input_files import as_fields, input_files
from deployments.ingress.body import parse_json, read_body, refusal
from deployments.ingress.form_fields import MEDIA_NAMES, nest
from deployments.ingress.schemas.clips import MAX_KEYFRAMES, MAX_REFERENCES, ClipFields
from deployments.ingress.uploads import MAX_BODY_BYTES
from deployments.media.inline import percent_decode
from models.errors import Refused

FORMS = "application/json", "multipart/form-data"  # for the OpenAPI schema
MAX_FORM_FIELDS = 200
MAX_FORM_FILES = MAX_KEYFRAMES + MAX_REFERENCES + 8

Fields = TypeVar("Fields", bound=ClipFields)
Pairs = list[tuple[str, str]]


async def read_fields(request: Request, schema: type[Fields]) -> tuple[Fields, dict[str, Any]]:
    """The fields without their media, and the media fields. In those, an uploaded file is its bytes."""
    body = await read_body(request)
    kind = request.headers.get("content-type", "").lower()
    uploads: dict[str, bytes] = {}
    if kind.startswith("multipart/form-data"):
        pairs, uploads = await _multipart(request, body, schema)
        fields = await asyncio.to_thread(_from_form, pairs, schema)
    elif kind.startswith("application/x-www-form-urlencoded") and re.match(rb"[^\s={\[]+=", body):
        fields = await asyncio.to_thread(lambda: _from_form(_urlencoded(body), schema))
    else:  # `curl -d` calls JSON a form
        fields = await parse_json(body, schema)
    files = [
        replace(file, source=uploads.get(file.source, file.source))
        if uploads and isinstance(file.source, str)
        else file
        for file in input_files(fields.media())
    ]
    emptied = dict.fromkeys(MEDIA_NAMES & schema.model_fields.keys())
    return fields.model_copy(update=emptied), as_fields(files)


async def _multipart(
    request: Request, body: bytes, schema: type[ClipFields]
) -> tuple[Pairs, dict[str, bytes]]:
    """A random name stands for each file while the fields are validated. Returns the files by those names."""

    async def chunks() -> AsyncIterator[bytes]:
        for start in range(0, len(body), 2**16):
            yield body[start : start + 2**16]
            await asyncio.sleep(0)

    limits = {"max_files": MAX_FORM_FILES, "max_fields": MAX_FORM_FIELDS, "max_part_size": MAX_BODY_BYTES}
    parser = MultiPartParser(request.headers, chunks(), **limits)  # type: ignore[arg-type]
    parser.spool_max_size = MAX_BODY_BYTES  # the body is in memory already
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise Refused(f"the form cannot be read: {getattr(error, 'message', error)}") from None
    if not re.search(rb"--\s*$", body[-64:]):  # the parser would silently drop the last part
        raise Refused("the form is cut off: it lacks its closing boundary")
    pairs, files = [], {}
    for name, value in form.multi_items():
        if not isinstance(value, UploadFile):
            pairs.append((name, value))
        elif name.partition("[")[0] not in MEDIA_NAMES:
            if name not in schema.model_fields and (advice := schema.UNSUPPORTED.get(name)):
                raise Refused(f"{name} is not supported; {advice}", name)
            valid = ", ".join(field for field in schema.model_fields if field in MEDIA_NAMES)
            raise Refused(f"{name[:60]} cannot be a file; these can: {valid}", name[:60])
        elif (data := await value.read()) or value.filename:  # a browser sends an unused file input too
            files[stand_in := secrets.token_hex(16)] = data
            pairs.append((name, stand_in))
    return pairs, files


def _urlencoded(body: bytes) -> Pairs:
    """As `parse_qsl` reads it, but without its memory for each escape."""
    if body.count(b"&") >= MAX_FORM_FIELDS:
        raise Refused(f"the form cannot be read: it is over the limit of {MAX_FORM_FIELDS} fields")
    pairs = [field.replace(b"+", b" ").partition(b"=") for field in body.split(b"&") if field]
    try:
        return [(percent_decode(name).decode(), percent_decode(value).decode()) for name, _, value in pairs]
    except ValueError as error:
        raise Refused(f"the form cannot be read: {error}") from None


def _from_form(pairs: Pairs, schema: type[Fields]) -> Fields:
    try:
        return schema.model_validate(nest(pairs, _text_fields(schema)))
    except ValidationError as error:
        raise refusal(error, schema) from None


@functools.cache
def _text_fields(schema: type[ClipFields]) -> frozenset[str]:
    def is_text(kind: dict[str, Any]) -> bool:
        return any(each.get("type") == "string" for each in kind.get("anyOf", [kind]))

    return frozenset(name for name, kind in schema.model_json_schema()["properties"].items() if is_text(kind))
