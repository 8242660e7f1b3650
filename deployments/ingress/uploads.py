"""Receives a request's body onto the disk, so that a slow or waiting upload holds no memory."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncIterator, Callable
from typing import IO

from fastapi import Request

from deployments.media.media_file import MAX_FILE_BYTES
from deployments.runtime.budgets import MIB
from deployments.runtime.errors import ApiError

MAX_BODY_BYTES = MAX_FILE_BYTES
SMALL_BODY_BYTES = 2**16  # stays in memory, and is outside every budget
MAX_SPOOLED_BYTES = 4096 * MIB
STALL_S = 120


class Uploads:
    def __init__(self, open_spool: Callable[[], IO[bytes]] = tempfile.TemporaryFile) -> None:
        self._open_spool = open_spool
        self.spooled = 0

    @contextlib.asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[bytes | IO[bytes]]:
        """Gives a small body itself, or else a file that is positioned at the body's end.

        FastAPI's `max_body_size` is not used: it answers 413 in plain text, and our clients expect JSON.
        """
        declared = request.headers.get("content-length", "")
        _check_size(int(declared) if declared.isdigit() else 0)
        chunks, start = request.stream(), b""
        while len(start) <= SMALL_BODY_BYTES and (chunk := await _next_chunk(chunks)):
            start += chunk
        if len(start) <= SMALL_BODY_BYTES:
            yield start
            return
        size, chunk = 0, start
        with self._open_spool() as file:
            try:
                while chunk:
                    _check_size(size + len(chunk))
                    self._check_room(len(chunk))
                    size, self.spooled = size + len(chunk), self.spooled + len(chunk)
                    # Not in a thread: Serve keeps fetching the body into memory while the loop is free.
                    file.write(chunk)
                    chunk = await _next_chunk(chunks)
                yield file
            finally:
                self.spooled -= size

    def _check_room(self, size: int) -> None:
        if self.spooled + size > MAX_SPOOLED_BYTES:
            message = f"{MAX_SPOOLED_BYTES // MIB:,} MiB of uploads are waiting already; try again shortly"
            raise ApiError(429, message, code="queue_full")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES // MIB} MiB")


async def _next_chunk(chunks: AsyncIterator[bytes]) -> bytes:
    """Empty at the body's end."""
    try:
        async with asyncio.timeout(STALL_S):
            return await anext(chunks, b"")
    except TimeoutError:
        raise ApiError(408, f"no part of the body arrived for {STALL_S:g} s; send it again") from None
