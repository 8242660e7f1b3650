"""Plays an animated WebP from its file, one frame at a time.

Pillow would first read the whole file into memory, twice. Here it decodes each frame as a still.
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from PIL import Image

from deployments.media.timeline import MAX_FRAMES, TRUNCATED, check_limits
from models.errors import Refused

ANIMATED, HAS_XMP, HAS_ALPHA = 0x02, 0x04, 0x10  # flags of the file
DISPOSED, NOT_BLENDED = 0x01, 0x02  # flags of a frame

_HEADER_BYTES = 30  # to the end of the VP8X chunk
_FRAME_HEADER_BYTES = 16
_MAX_CHUNKS = MAX_FRAMES + 10_000  # so that millions of empty ones cost nothing
_INFO_KEYS = {b"ICCP": "icc_profile", b"EXIF": "exif", b"XMP ": "xmp"}
_MAX_INFO_BYTES = 1 << 24


@dataclass(frozen=True, slots=True)
class _Patch:
    """The part of the canvas that a frame draws, and where its pixels are in the file."""

    box: tuple[int, int, int, int]
    seconds: float
    flags: int
    position: int
    length: int


def is_animated(start: bytes) -> bool:
    """`start` is the start of a WebP file."""
    return len(start) >= _HEADER_BYTES and start[12:16] == b"VP8X" and bool(start[20] & ANIMATED)


def canvas_size(start: bytes) -> tuple[int, int]:
    return _number(start, 24) + 1, _number(start, 27) + 1


class WebpAnimation:
    def __init__(self, file: IO[bytes]) -> None:
        """Checks the file's structure, and decodes nothing."""
        self._file, self._patches = file, list[_Patch]()
        file.seek(0)
        start = file.read(_HEADER_BYTES)
        self.size, self._has_alpha = canvas_size(start), bool(start[20] & HAS_ALPHA)
        self.info: dict[str, bytes] = {}  # as Pillow names them
        for kind, length in self._chunks(8 + int.from_bytes(start[4:8], "little")):
            if kind == b"ANMF":
                self._patches.append(self._read_patch(length))
                check_limits(*self.size, len(self._patches), 0)
            elif kind in _INFO_KEYS and length <= _MAX_INFO_BYTES:
                self.info[_INFO_KEYS[kind]] = file.read(length)
        if not self._patches:
            raise Refused(f"{TRUNCATED}: it has no frames")

    @property
    def durations(self) -> list[float]:
        return [patch.seconds for patch in self._patches]

    def pictures(self) -> Iterator[Image.Image]:
        canvas = Image.new("RGBA", self.size)
        for patch in self._patches:
            picture = self._decode(patch)
            if patch.flags & NOT_BLENDED:
                canvas.paste(picture, patch.box)
            else:
                canvas.alpha_composite(picture, patch.box[:2])
            shown = canvas.convert("RGBA" if self._has_alpha else "RGB")
            shown.info.update(self.info.items())
            yield shown
            if patch.flags & DISPOSED:
                canvas.paste((0, 0, 0, 0), patch.box)

    def _chunks(self, end: int) -> Iterator[tuple[bytes, int]]:
        """Each one's kind and length, with the file at its body."""
        if end > self._file.seek(0, io.SEEK_END):
            raise Refused(f"{TRUNCATED}: the WebP is shorter than its header says")
        position = 12
        for _ in range(_MAX_CHUNKS):
            if position + 8 > end:
                return
            self._file.seek(position)
            kind, length = struct.unpack("<4sI", self._file.read(8))
            if position + 8 + length > end:
                break
            yield kind, length
            position += 8 + length + length % 2
        raise Refused(f"{TRUNCATED}: the WebP's chunks are invalid")

    def _read_patch(self, length: int) -> _Patch:
        header = self._file.read(_FRAME_HEADER_BYTES)
        left, top = 2 * _number(header, 0), 2 * _number(header, 3)
        right, bottom = left + _number(header, 6) + 1, top + _number(header, 9) + 1
        if length <= _FRAME_HEADER_BYTES or right > self.size[0] or bottom > self.size[1]:
            raise Refused(f"{TRUNCATED}: frame {len(self._patches)} is empty or outside the picture")
        milliseconds = _number(header, 12)
        seconds = milliseconds / 1000 if milliseconds > 10 else 0.1  # as browsers play it
        box = left, top, right, bottom
        return _Patch(box, seconds, header[15], self._file.tell(), length - _FRAME_HEADER_BYTES)

    def _decode(self, patch: _Patch) -> Image.Image:
        left, top, right, bottom = patch.box
        extent = (right - left - 1).to_bytes(3, "little") + (bottom - top - 1).to_bytes(3, "little")
        self._file.seek(patch.position)
        # With the size in its header, libwebp refuses a frame whose pixels have another.
        body = b"WEBPVP8X" + struct.pack("<II", 10, HAS_ALPHA) + extent + self._file.read(patch.length)
        body += bytes(len(body) % 2)
        still = io.BytesIO(b"RIFF" + struct.pack("<I", len(body)) + body)
        return Image.open(still, formats=["WEBP"]).convert("RGBA")


def _number(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + 3], "little")
