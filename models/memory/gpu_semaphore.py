"""A semaphore across the processes on one GPU: they run together only while their memory fits.

Each process writes its claim, in bytes, to its own file in a shared folder, and holds a lock on that file.
The kernel releases the lock when the process dies, so a dead process never blocks the GPU.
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


class GpuMemorySemaphore:
    """`pool` is the memory that is free when every process on the GPU is idle. Not thread-safe."""

    def __init__(self, folder: Path, pool: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self.pool = folder, pool
        unlisted = folder / uuid.uuid4().hex
        self._file = unlisted.open("wb")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self.release()
        # Add the suffix only after locking, or another process could delete the file as a dead process's.
        self._path = unlisted.rename(unlisted.with_suffix(".claim"))

    def acquire(self, size: int) -> None:
        """Waits until `size` bytes fit next to the other claims, or there are none. Later callers queue."""
        self.release()
        with (self._folder / "queue").open("wb") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            while (claimed := sum(claim for claim, _ in self._others())) and claimed + size > self.pool:
                self._write(0, waiting=True)
                time.sleep(POLL_S)
            self._write(max(1, size), waiting=False)

    def has_room_for(self, size: int) -> bool:
        """Whether this process's claim could be `size` bytes now. Any thread may ask."""
        return size + sum(claim for claim, _ in self._others()) <= self.pool

    def resize(self, size: int) -> None:
        """Changes the claim without waiting."""
        self._write(size, waiting=False)

    def release(self) -> None:
        self._write(0, waiting=False)

    def has_waiters(self) -> bool:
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
                except BlockingIOError:  # the file is locked, so its process is alive
                    yield _CLAIM.unpack(file.read())
                else:
                    path.unlink()
