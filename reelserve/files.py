"""Reads users' files within a size limit, and writes files atomically."""

import codecs
import os
import re
from pathlib import Path

MAX_TEXT_BYTES = 64 * 2**20
# By a file's ending.
FORMATS = {
    "mp4": "mp4",
    "webm": "webm",
    "gif": "gif",
    "png": "png",
    "jpg": "jpeg",
    "jpeg": "jpeg",
    "webp": "webp",
}


class BadInput(ValueError):
    """What the user gave cannot be used. The message says what would be right."""


def write_whole(path: Path, data: bytes) -> Path:
    target = path.resolve()
    partial = target.with_name(f".{target.name[:100]}.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return path


def read_bytes(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise BadInput(f"{path} is over the limit of {limit / 2**20:g} MiB")
    return data


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    data = read_bytes(path, MAX_TEXT_BYTES)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {number}: this is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text; save the file as UTF-8")
    # Not `splitlines`, which also breaks at characters that a prompt may hold. Joined files have inner BOMs.
    lines = (line.lstrip("\ufeff").strip() for line in re.split(r"\r\n|\r|\n", text.rstrip("\x1a")))
    return [(number, line) for number, line in enumerate(lines, 1) if line]
