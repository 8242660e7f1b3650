"""Makes a generated clip's thumbnail, sprite sheet and last frame on demand."""

import base64
import io
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

import av
from PIL import Image

from deployments.media.clip_formats import ClipFormatName
from deployments.media.high_depth import SCALING
from deployments.media.provenance import Provenance, save_picture
from deployments.media.webp_frames import WebpAnimation

THUMBNAIL_SIDE, SPRITE_SIDE = 640, 256
SPRITES, COLUMNS = 16, 4


def thumbnail(video: IO[bytes], format_name: ClipFormatName = "mp4") -> bytes:
    """The first frame, as WebP."""
    return _encode(_decode_frames(video, format_name, [0], THUMBNAIL_SIDE)[0], "WEBP")


def spritesheet(video: IO[bytes], frames: int, format_name: ClipFormatName = "mp4") -> bytes:
    """Evenly spaced frames, the first and the last included, in rows, as JPEG."""
    count = min(frames, SPRITES)
    tiles = _decode_frames(
        video, format_name, [round(k * (frames - 1) / max(1, count - 1)) for k in range(count)], SPRITE_SIDE
    )
    width, height = tiles[0].size
    sheet = Image.new("RGB", (width * min(count, COLUMNS), height * math.ceil(count / COLUMNS)))
    for k, tile in enumerate(tiles):
        sheet.paste(tile, (k % COLUMNS * width, k // COLUMNS * height))
    return _encode(sheet, "JPEG")


def last_frame(video: IO[bytes], format_name: ClipFormatName, tags: Provenance) -> bytes:
    """At full size, as PNG."""
    [render] = deque(_frames(video, format_name, from_last_keyframe=True), maxlen=1)
    file = io.BytesIO()
    save_picture(render(), file, "png", 100, tags)
    return file.getvalue()


def still_thumbnail(image: IO[bytes]) -> bytes:
    """Of a generated image, as WebP."""
    picture = Image.open(image)
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return _encode(picture, "WEBP")


def data_url(picture: Image.Image, image_format: str = "JPEG") -> str:
    encoded = base64.b64encode(_encode(picture, image_format)).decode()
    return f"data:image/{image_format.lower()};base64,{encoded}"


def _decode_frames(
    video: IO[bytes], format_name: ClipFormatName, wanted: list[int], side: int
) -> list[Image.Image]:
    pictures = []
    for index, render in enumerate(itertools.islice(_frames(video, format_name), wanted[-1] + 1)):
        if index in wanted:
            pictures.append(render())
            pictures[-1].thumbnail((side, side))
    return pictures


def _frames(
    video: IO[bytes], format_name: ClipFormatName, from_last_keyframe: bool = False
) -> Iterator[Callable[[], Image.Image]]:
    """A way to draw each frame. The clip is our own, so the limits on input do not apply to it."""
    if format_name == "webp":
        yield from (picture.copy for picture in WebpAnimation(video).pictures())
        return
    video.seek(0)
    with av.open(video, "r", format=format_name) as file:
        if from_last_keyframe and format_name != "gif" and file.duration:
            file.seek(file.duration)
        yield from (partial(_to_picture, frame) for frame in file.decode(video=0))


def _to_picture(frame: av.VideoFrame) -> Image.Image:
    """FFmpeg's default conversion is faster, but darker by a level or two, which a next clip would show."""
    return Image.fromarray(frame.to_ndarray(format="rgb24", interpolation=SCALING, threads=1))


def _encode(picture: Image.Image, image_format: str) -> bytes:
    file = io.BytesIO()
    picture.save(file, image_format, quality=85)
    return file.getvalue()
