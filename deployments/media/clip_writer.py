"""What the writers of all clip formats have in common."""

from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np

from deployments.media.mp4 import frame_rate


class ClipFile(ABC):
    """Add frames and sound in any order, then call `finish`. To give up instead, call `close`."""

    def __init__(self, path: Path, size: tuple[int, int], fps: float) -> None:
        self.path, self.frames = path, 0
        self._size, self._rate = size, frame_rate(fps)

    def add_frames(self, pixels: np.ndarray) -> None:
        """`pixels` is uint8 RGB, [frames, height, width, 3]. They are scaled to the clip's size."""
        for rgb in pixels:
            self._add_frame(np.ascontiguousarray(rgb))
            self.frames += 1

    def add_sound(self, samples: np.ndarray, rate: int) -> None:
        """`samples` is float32, [channels, time]. It follows the sound so far."""
        raise ValueError("this clip was opened without sound")

    def pad_sound(self, frames: int) -> None:
        """Adds silence until the sound, if the clip has any, is as long as this many frames."""
        return

    def finish(self) -> None:
        """Completes the file. Its sound is cut, or padded with silence, to last as long as its frames."""
        try:
            if not self.frames:
                raise ValueError("a clip needs at least one frame")
            self._complete()
        finally:
            self.close()

    @abstractmethod
    def close(self) -> None:
        """May be called at any time, and again. The file is left for the caller to delete."""

    @abstractmethod
    def _add_frame(self, rgb: np.ndarray) -> None: ...

    @abstractmethod
    def _complete(self) -> None: ...
