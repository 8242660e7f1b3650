"""Lets the processes on one GPU work at the same time only while their memory adds up.

Each keeps its claim in a file of a shared folder and holds a lock on that file. The kernel drops the lock
when the process dies, so a dead process never keeps the GPU.
"""

import contextlib
import fcntl
import os
import struct
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

POLL_S = 0.02
_CLAIM = struct.Struct("q?")  # the bytes claimed, and whether the process is waiting for more


class GpuTurns:
    """`pool` is the memory that is left when every process on the GPU is idle. For use by one thread."""

    def __init__(self, folder: Path, pool: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self.pool = folder, pool
        unlisted = folder / uuid.uuid4().hex
        self._file = unlisted.open("wb")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.leave()
        # Listed only once it is locked, or another process could take it for a dead one's.
        self._path = unlisted.rename(unlisted.with_suffix(".claim"))

    def take(self, size: int) -> None:
        """Waits until `size` fits beside the others' claims. Later arrivals wait behind it."""
        self.leave()
        with (self._folder / "queue").open("wb") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            while (claimed := sum(claim for claim, _ in self._others())) and claimed + size > self.pool:
                self._write(0, waiting=True)
                time.sleep(POLL_S)
            self._write(max(1, size), waiting=False)

    def leave(self) -> None:
        self._write(0, waiting=False)

    def someone_waits(self) -> bool:
        return any(waiting for _, waiting in self._others())

    def close(self) -> None:
        self._file.close()

    def _write(self, size: int, *, waiting: bool) -> None:
        os.pwrite(self._file.fileno(), _CLAIM.pack(size, waiting), 0)

    def _others(self) -> Iterator[tuple[int, bool]]:
        for path in set(self._folder.glob("*.claim")) - {self._path}:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:  # its owner lives
                    yield _CLAIM.unpack(file.read())
                else:
                    path.unlink()
