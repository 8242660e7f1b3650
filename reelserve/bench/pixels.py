"""Decodes a server's outputs, a frame at a time."""

import hashlib
import io
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import av
import numpy as np
from PIL import Image


class Undecodable(ValueError):
    pass


@dataclass(frozen=True)
class Decoded:
    format: str
    width: int
    height: int
    frames: int
    fps: float | None
    audio: bool
    pixels_sha256: str


def decode(data: bytes, is_clip: bool) -> Decoded:
    pixels, shapes = hashlib.sha256(), []
    for frame in frames(data, is_clip):
        pixels.update(frame.tobytes())
        shapes.append(frame.shape[:2])
    if len(set(shapes)) != 1:
        raise Undecodable("its frames differ in size" if shapes else "it has no frames")
    height, width = shapes[0]
    if not is_clip:
        kind = str(Image.open(io.BytesIO(data)).format).lower()
        return Decoded(kind, width, height, 1, None, False, pixels.hexdigest())
    with av.open(io.BytesIO(data), "r", format="mp4") as container:
        rate, audio = container.streams.video[0].average_rate, bool(container.streams.audio)
    return Decoded("mp4", width, height, len(shapes), float(rate or 0), audio, pixels.hexdigest())


def frames(data: bytes, is_clip: bool) -> Iterator[np.ndarray]:
    """As 8-bit RGB. The formats are named, since some others make a decoder open further files."""
    try:
        if is_clip:
            with av.open(io.BytesIO(data), "r", format="mp4") as container:
                yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))
        else:
            yield np.asarray(Image.open(io.BytesIO(data), formats=("PNG", "JPEG", "WEBP")).convert("RGB"))
    except Image.UnidentifiedImageError:
        raise Undecodable("it is no PNG, JPEG or WebP") from None
    except (
        av.FFmpegError,
        OSError,
        IndexError,
        SyntaxError,
        ValueError,
        Image.DecompressionBombError,
    ) as error:
        raise Undecodable(str(error)) from None


def psnr(first: bytes, second: bytes, is_clip: bool) -> float | None:
    """In dB over all frames; infinite if they are identical, None if their shapes differ."""
    error, count = 0.0, 0
    for a, b in itertools.zip_longest(frames(first, is_clip), frames(second, is_clip)):
        if a is None or b is None or a.shape != b.shape:
            return None
        error += float(np.square(a.astype(np.float64) - b).sum())
        count += a.size
    return 10 * math.log10(255**2 * count / error) if error else math.inf
