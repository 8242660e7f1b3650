"""Decoded pictures and videos that wait on the disk. Five seconds of 720p would take 300 MiB of memory."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from PIL import Image

from models.inputs import Inputs, Media
from models.spec.tasks import Condition, Role

OpenSpool = Callable[[], IO[bytes]]


class StoredMedia:
    """Its file has no name, so it goes with this object. A pickled copy has the pixels instead."""

    def __init__(self, condition: Condition, pixels: IO[bytes] | np.ndarray) -> None:
        self.condition, self._pixels = condition, pixels

    @classmethod
    def of(cls, condition: Condition, frames: Iterable[Image.Image], open_spool: OpenSpool) -> "StoredMedia":
        """The frames have one size, which `condition` need not state."""
        stored = cls(condition, file := open_spool())
        weakref.finalize(stored, file.close)
        for count, frame in enumerate(frames, 1):
            file.write(frame.tobytes())
            stored.condition = replace(condition, width=frame.width, height=frame.height, frames=count)
        file.flush()
        return stored

    def load(self) -> Media:
        what, pixels = self.condition, self._array().reshape(self.condition.frames, -1)
        mode = "L" if what.role == "mask" else "RGB"
        frames = [Image.frombytes(mode, (what.width, what.height), frame.data) for frame in pixels]
        return Media(what.role, frames, what.frame, what.strength)

    def __reduce__(self) -> tuple[Any, ...]:
        """Serve pickles a call's arguments only when a replica takes the call, and one call at a time."""
        return StoredMedia, (self.condition, self._array())

    def _array(self) -> np.ndarray:
        if isinstance(self._pixels, np.ndarray):
            return self._pixels
        return np.asarray(np.memmap(self._pixels, np.uint8, "r"))


@dataclass(frozen=True)
class StoredInputs:
    """All the media of one request."""

    media: tuple[StoredMedia, ...]

    def find(self, role: Role) -> StoredMedia | None:
        return next((each for each in self.media if each.condition.role == role), None)

    def load(self) -> Inputs:
        return Inputs(*(each.load() for each in self.media))
