"""Estimates the memory that decoding a file takes, from its header alone."""

import contextlib
import math

from PIL import Image

from deployments.media import formats, webp_frames
from deployments.media.containers import open_stream
from deployments.media.media_file import MediaFile, head, open_file
from deployments.media.pictures import FORMATS, MAX_PIXELS
from deployments.media.timeline import MAX_FRAME_PIXELS

PICTURE_BYTES_PER_PIXEL = 16  # Pillow takes 4, and converting and turning a picture makes copies
VIDEO_BYTES_PER_PIXEL = 48  # the decoder's reference frames, and one frame as a picture


def picture_bytes(source: MediaFile) -> int:
    """0 for a file that will be refused before it is decoded."""
    with (
        contextlib.suppress(Exception),
        open_file(source) as file,
        Image.open(file, formats=FORMATS) as picture,
    ):
        pixels = picture.width * picture.height
        return PICTURE_BYTES_PER_PIXEL * pixels if pixels <= MAX_PIXELS else 0
    return 0


def video_bytes(source: MediaFile) -> int:
    start = head(source)
    name = formats.identify(start, formats.PICTURES)
    if name == "WebP" and webp_frames.is_animated(start):  # Pillow would read all of it
        pixels = math.prod(webp_frames.canvas_size(start))
        return VIDEO_BYTES_PER_PIXEL * pixels if pixels <= MAX_FRAME_PIXELS else 0
    if name and (animation := picture_bytes(source)):
        return animation * VIDEO_BYTES_PER_PIXEL // PICTURE_BYTES_PER_PIXEL
    with contextlib.suppress(Exception), open_stream(source) as (_, stream):
        pixels = stream.width * stream.height
        return VIDEO_BYTES_PER_PIXEL * pixels if pixels <= MAX_FRAME_PIXELS else 0
    return 0
