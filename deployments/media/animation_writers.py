"""Writes clips as looping GIF and WebP, one frame at a time.

Pillow's own animation writers hold every frame until the end, and merge frames that are alike. So Pillow
encodes each frame here, and only the few bytes between the frames are ours.
"""

import contextlib
import gc
import io
import math
import struct
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import GifImagePlugin, Image

from deployments.media.clip_writer import ClipFile
from deployments.media.palettes import Ditherer
from deployments.media.provenance import Provenance
from deployments.media.webp_frames import ANIMATED, HAS_XMP, NOT_BLENDED

# GIF readers take XMP for blocks with lengths. Wherever one lands in this ramp, it is led to the end.
_GIF_XMP_END = b"\x01" + bytes(range(255, -1, -1)) + b"\0"
_KEEP_FRAME = 1  # GIF's disposal method
_WORTH_COLLECTING = 1 << 17  # pixels a frame, from which a ditherer holds several MB


class _AnimationFile(ClipFile):
    def __init__(self, path: Path, size: tuple[int, int], fps: float) -> None:
        super().__init__(path, size, fps)
        self._file = path.open("wb")

    def close(self) -> None:
        # `finish` has closed the file itself, so an error here is about a file that nobody wants.
        with contextlib.suppress(OSError):
            self._file.close()

    def _scaled(self, rgb: np.ndarray) -> Image.Image:
        return Image.fromarray(rgb).resize(self._size, Image.Resampling.BICUBIC)

    def _duration(self, ticks_a_second: int) -> int:
        """Of the next frame. Its start and end are rounded, not its length, so no error adds up."""
        start, end = (
            math.floor(frame * ticks_a_second / self._rate + Fraction(1, 2))
            for frame in (self.frames, self.frames + 1)
        )
        return end - start


class GifFile(_AnimationFile):
    def __init__(self, path: Path, size: tuple[int, int], fps: float, tags: Provenance) -> None:
        super().__init__(path, size, fps)
        self._ditherer: Ditherer | None = Ditherer(size)
        comment = f"{tags.comment}\nPrompt: {tags.description}" if tags.description else tags.comment
        header, _ = GifImagePlugin.getheader(Image.new("P", size), info={"loop": 0, "comment": comment})
        self._file.writelines([*header, b"!\xff\x0bXMP DataXMP", tags.xmp(), _GIF_XMP_END])

    def close(self) -> None:
        super().close()
        was_open, self._ditherer = self._ditherer is not None, None
        if was_open and self._size[0] * self._size[1] >= _WORTH_COLLECTING:
            # PyAV's filter graph is a reference cycle, and the next full collection may be far off.
            gc.collect()

    def _add_frame(self, rgb: np.ndarray) -> None:
        assert self._ditherer is not None
        picture, milliseconds = self._ditherer.dither(self._scaled(rgb)), 10 * self._duration(100)
        parts = GifImagePlugin.getdata(
            picture, duration=milliseconds, disposal=_KEEP_FRAME, include_color_table=True
        )
        self._file.writelines(parts)
        parts.clear()  # Pillow keeps the list in a class, which only the garbage collector frees

    def _complete(self) -> None:
        self._file.write(b";")
        self._file.close()


class WebpFile(_AnimationFile):
    def __init__(self, path: Path, size: tuple[int, int], fps: float, tags: Provenance, crf: int) -> None:
        super().__init__(path, size, fps)
        self._tags, self._quality = tags, 100 - crf
        self._extent = b"".join((side - 1).to_bytes(3, "little") for side in size)
        self._file.write(b"RIFF\0\0\0\0WEBP")
        self._write_chunk(b"VP8X", struct.pack("<I", ANIMATED | HAS_XMP) + self._extent)
        self._write_chunk(b"ANIM", b"\xff\xff\xff\xff\0\0")  # on white, and for ever

    def _add_frame(self, rgb: np.ndarray) -> None:
        still = io.BytesIO()
        self._scaled(rgb).save(still, "WEBP", quality=self._quality)
        header = bytes(6) + self._extent + self._duration(1000).to_bytes(3, "little") + bytes([NOT_BLENDED])
        self._write_chunk(b"ANMF", header + still.getvalue()[12:])

    def _complete(self) -> None:
        self._write_chunk(b"XMP ", self._tags.xmp())
        size = self._file.tell() - 8
        self._file.seek(4)
        self._file.write(struct.pack("<I", size))
        self._file.close()

    def _write_chunk(self, kind: bytes, body: bytes) -> None:
        self._file.writelines([struct.pack("<4sI", kind, len(body)), body, bytes(len(body) % 2)])
