"""Estimates the memory that decoding a file takes, from its header alone."""

import contextlib
import io

from PIL import Image

from deployments.media.containers import open_stream
from deployments.media.pictures import FORMATS, MAX_PIXELS
from deployments.media.timeline import MAX_FRAME_PIXELS

PICTURE_BYTES_PER_PIXEL = 16  # Pillow takes 4, and converting and turning a picture makes copies
VIDEO_BYTES_PER_PIXEL = 48  # the decoder's reference frames, and one frame as a picture


def picture_bytes(data: bytes) -> int:
    """0 for a file that will be refused before it is decoded."""
    with contextlib.suppress(Exception), Image.open(io.BytesIO(data), formats=FORMATS) as picture:
        pixels = picture.width * picture.height
        return PICTURE_BYTES_PER_PIXEL * pixels if pixels <= MAX_PIXELS else 0
    return 0


def video_bytes(data: bytes) -> int:
    if animation := picture_bytes(data):
        return animation * VIDEO_BYTES_PER_PIXEL // PICTURE_BYTES_PER_PIXEL
    with contextlib.suppress(Exception), open_stream(data) as (_, stream):
        pixels = stream.width * stream.height
        return VIDEO_BYTES_PER_PIXEL * pixels if pixels <= MAX_FRAME_PIXELS else 0
    return 0
