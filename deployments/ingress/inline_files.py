"""A JSON answer with files in it as base64, which is read from the disk piece by piece as it is sent."""

import base64
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

_CHUNK_BYTES = 3 * 2**17  # a multiple of 3, so that only the last piece is padded


class InlineFile:
    """Stands for a file's base64 in `json_with_files`. The file may be moved or removed meanwhile."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self.length = (os.fstat(self._file.fileno()).st_size + 2) // 3 * 4

    def __iter__(self) -> Iterator[bytes]:
        while chunk := self._file.read(_CHUNK_BYTES):
            yield base64.b64encode(chunk)

    def __del__(self) -> None:
        if file := getattr(self, "_file", None):
            file.close()


def json_with_files(content: dict[str, Any]) -> Response:
    files: list[InlineFile] = []
    marker = secrets.token_hex(16)  # random, so that no text of the user's can contain it

    def mark(file: InlineFile) -> str:
        files.append(file)
        return marker

    text = json.dumps(content, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=mark)
    first, *rest = text.encode().split(marker.encode())

    def pieces() -> Iterator[bytes]:
        yield first
        for file, following in zip(files, rest, strict=True):
            yield from file
            yield following

    length = sum(map(len, (first, *rest))) + sum(file.length for file in files)
    if length <= _CHUNK_BYTES:  # streaming would cost more than it saves
        return Response(b"".join(pieces()), media_type="application/json")
    return StreamingResponse(pieces(), headers={"Content-Length": str(length)}, media_type="application/json")
