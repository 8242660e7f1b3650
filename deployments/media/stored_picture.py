"""A decoded picture that waits on the disk. One of 4096x4096 would take 64 MiB of memory."""

import os
import weakref
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL import Image

OpenSpool = Callable[[], IO[bytes]]


class StoredPicture:
    """Its file has no name, so it goes with this object. A pickled copy has the pixels instead."""

    def __init__(self, size: tuple[int, int], pixels: IO[bytes] | np.ndarray) -> None:
        self.size, self._pixels = size, pixels

    @classmethod
    def of(cls, picture: Image.Image, open_spool: OpenSpool) -> "StoredPicture":
        stored = cls(picture.size, file := open_spool())
        weakref.finalize(stored, file.close)
        file.write(picture.tobytes())
        file.flush()
        return stored

    def load(self) -> Image.Image:
        return Image.frombytes("RGB", self.size, self._array().data)

    def __reduce__(self) -> tuple[Any, ...]:
        """Serve pickles a call's arguments only when a replica takes the call, and one call at a time."""
        return StoredPicture, (self.size, self._array())

    def _array(self) -> np.ndarray:
        if isinstance(self._pixels, np.ndarray):
            return self._pixels
        width, height = self.size
        return np.frombuffer(os.pread(self._pixels.fileno(), 3 * width * height, 0), np.uint8)
