"""Builds a generation request's body: JSON, or a form if its files would be too large in base64."""

import base64
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from reelserve.client.answers import Job, Output
from reelserve.files import BadInput, read_bytes
from reelserve.media_fields import LIST_FIELDS, with_media

# The service takes a body of 64 MiB. Both leave room for the other fields.
MAX_UPLOAD_BYTES = 63 * 2**20  # a request's files together
MAX_BASE64_BYTES = 47 * 2**20  # the most that fit once base64 has added a third


def request_body(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with which `Transport` sends these fields. They can be sent again."""
    size = 0

    def read(name: str, media: Any) -> Any:
        nonlocal size
        sent = _as_sent(name, media)
        size += len(sent) if isinstance(sent, bytes | str) else 0
        if size > MAX_UPLOAD_BYTES:
            raise BadInput(
                f"{name}: a request's files together are over the limit of {MAX_UPLOAD_BYTES // 2**20} MiB; "
                "make them smaller, or name an earlier result by its id"
            )
        return sent

    fields = with_media(fields, read)
    if size > MAX_BASE64_BYTES:
        return {"files": list(_parts(fields))}
    return {"body": with_media(fields, _in_json)}


def _as_sent(name: str, media: Any) -> bytes | str | dict[str, Any]:
    match media:
        case bytes() | bytearray():
            return bytes(media)
        case Job():
            return {"id": media.id}
        case Output(id=None):
            return media.data
        case Output():
            return {"id": media.id} | ({"index": media.index} if media.index else {})
        case Mapping():
            return dict(media)
        case str():  # never a path, or a program that passes on its users' text would upload its own files
            return media
        case os.PathLike():
            return read_bytes(Path(media).expanduser(), MAX_UPLOAD_BYTES)
    raise BadInput(f"{name} must be a path, bytes or an earlier result, not {type(media).__name__}")


def _in_json(name: str, media: Any) -> Any:
    return base64.b64encode(media).decode() if isinstance(media, bytes) else media


def _parts(fields: Mapping[str, Any]) -> Iterator[tuple[str, tuple[str | None, bytes]]]:
    """Each part's name, with its file name and content."""
    for name, value in _flattened(fields):
        if isinstance(value, bytes):
            yield name, ("upload", value)
        elif value is not None:
            try:
                yield name, (None, (value if isinstance(value, str) else json.dumps(value)).encode())
            except UnicodeEncodeError:
                raise BadInput(f"{name} has broken characters; send valid text") from None


def _flattened(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if name not in LIST_FIELDS or not isinstance(value, list):
            yield name, value
            continue
        for index, entry in enumerate(value):
            if name == "keyframes" and isinstance(entry, Mapping):
                yield from ((f"{name}[{index}][{key}]", each) for key, each in entry.items())
            else:
                yield f"{name}[{index}]", entry
