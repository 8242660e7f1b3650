"""Reads parts of a file that is either in memory or on the disk."""

import contextlib
import io
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

MediaFile = bytes | Path

MAX_FILE_BYTES = 64 * 2**20  # of one that is read into memory whole

_END_BYTES = 1 << 16


def open_file(source: MediaFile) -> IO[bytes]:
    """The result has no name, from which FFmpeg would guess a format."""
    if isinstance(source, Path):
        return os.fdopen(os.open(source, os.O_RDONLY), "rb")
    return io.BytesIO(source)


def file_size(source: MediaFile) -> int:
    return source.stat().st_size if isinstance(source, Path) else len(source)


def head(source: MediaFile) -> bytes:
    with open_file(source) as file:
        return file.read(_END_BYTES)


def tail(source: MediaFile) -> bytes:
    with open_file(source) as file:
        file.seek(max(0, file_size(source) - _END_BYTES))
        return file.read()


@contextlib.contextmanager
def mapped(source: MediaFile) -> Iterator[bytes]:
    """All of the file, to slice or search. The system reads what is touched, and may drop it again."""
    if not isinstance(source, Path):
        yield source
    elif not file_size(source):  # an empty file cannot be mapped
        yield b""
    else:
        with source.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield cast(bytes, data)
