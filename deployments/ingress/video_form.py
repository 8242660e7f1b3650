"""Reads the body of `POST /v1/videos`, which may be JSON, a multipart form or a URL-encoded form."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request
from pydantic import ValidationError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from deployments.ingress.body import parse_json, read_body, refusal
from deployments.ingress.form_fields import nest
from deployments.ingress.schemas.videos import VideoFields
from deployments.ingress.uploads import MAX_BODY_BYTES
from deployments.media.inline import decode_inline, percent_decode
from models.errors import Refused

MAX_FORM_FIELDS = 200
MAX_METADATA_BYTES = 2**14
_PICTURE_FIELDS = ("input_reference", "image")


def _is_text(schema: dict[str, Any]) -> bool:
    return any(kind.get("type") == "string" for kind in schema.get("anyOf", [schema]))


_TEXT_FIELDS = {
    name for name, kind in VideoFields.model_json_schema()["properties"].items() if _is_text(kind)
}


async def read_video(request: Request) -> tuple[VideoFields, bytes | None]:
    """Returns the fields without the picture, and the picture's bytes."""
    body = await read_body(request)
    kind = request.headers.get("content-type", "").lower()
    files: list[bytes] = []
    if kind.startswith("multipart/form-data"):
        pairs, files = await _multipart(request, body)
        fields = await asyncio.to_thread(_from_form, pairs)
    elif kind.startswith("application/x-www-form-urlencoded") and not re.match(rb"\s*\{", body):
        fields = await asyncio.to_thread(lambda: _from_form(_urlencoded(body)))
    else:
        fields = await parse_json(body, VideoFields)
    if len(json.dumps(fields.metadata)) > MAX_METADATA_BYTES:
        raise Refused(f"metadata is over the limit of {MAX_METADATA_BYTES:,} bytes", "metadata")
    try:
        json.dumps(fields.metadata, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise Refused("metadata must be plain JSON, without NaN or broken characters", "metadata") from None
    reference = fields.input_reference.image_url if fields.input_reference else None
    inline = [text for text in (fields.image, reference) if text is not None]
    if len(files) + len(inline) > 1:
        raise Refused("send one picture, as input_reference or as image", "input_reference")
    if inline and re.match("https?://", inline[0]):
        raise Refused("a picture's URL is not fetched; send the file or a data URL", "input_reference")
    files += [await asyncio.to_thread(decode_inline, text) for text in inline]
    return fields.model_copy(update={"image": None, "input_reference": None}), next(iter(files), None)


async def _multipart(request: Request, body: bytes) -> tuple[list[tuple[str, str]], list[bytes]]:
    async def chunks() -> AsyncIterator[bytes]:
        for start in range(0, len(body), 2**16):
            yield body[start : start + 2**16]
            await asyncio.sleep(0)

    limits = {"max_files": 2, "max_fields": MAX_FORM_FIELDS, "max_part_size": MAX_BODY_BYTES}
    parser = MultiPartParser(request.headers, chunks(), **limits)  # type: ignore[arg-type]
    parser.spool_max_size = MAX_BODY_BYTES  # the body is in memory already
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise Refused(f"the form cannot be read: {getattr(error, 'message', error)}") from None
    if not re.search(rb"--\s*$", body[-64:]):  # the parser would silently drop the last part
        raise Refused("the form is cut off: it lacks its closing boundary")
    pairs, files = [], []
    for name, value in form.multi_items():
        if not isinstance(value, UploadFile):
            pairs.append((name, value))
        elif name not in _PICTURE_FIELDS:
            if name not in VideoFields.model_fields and (advice := VideoFields.UNSUPPORTED.get(name)):
                raise Refused(f"{name} is not supported; {advice}", name)
            raise Refused(f"{name[:60]} cannot be a file; only input_reference can", name[:60])
        elif (data := await value.read()) or value.filename:  # a browser sends an unused file input too
            files.append(data)
    return pairs, files


def _urlencoded(body: bytes) -> list[tuple[str, str]]:
    """As `parse_qsl` reads it, but without its memory for each escape."""
    if body.count(b"&") >= MAX_FORM_FIELDS:
        raise Refused(f"the form cannot be read: it is over the limit of {MAX_FORM_FIELDS} fields")
    pairs = [field.replace(b"+", b" ").partition(b"=") for field in body.split(b"&") if field]
    try:
        return [(percent_decode(name).decode(), percent_decode(value).decode()) for name, _, value in pairs]
    except ValueError as error:
        raise Refused(f"the form cannot be read: {error}") from None


def _from_form(pairs: list[tuple[str, str]]) -> VideoFields:
    try:
        return VideoFields.model_validate(nest(pairs, _TEXT_FIELDS))
    except ValidationError as error:
        raise refusal(error, VideoFields) from None
