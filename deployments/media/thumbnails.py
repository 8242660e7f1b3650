"""Makes a generated clip's thumbnail and sprite sheet on demand."""

import io
import itertools
import math
from typing import IO

import av
from PIL import Image

THUMBNAIL_SIDE, SPRITE_SIDE = 640, 256
SPRITES, COLUMNS = 16, 4


def thumbnail(video: IO[bytes]) -> bytes:
    """The first frame, as WebP."""
    return _encode(_decode_frames(video, [0], THUMBNAIL_SIDE)[0], "WEBP")


def spritesheet(video: IO[bytes], frames: int) -> bytes:
    """Evenly spaced frames, the first and the last included, in rows, as JPEG."""
    count = min(frames, SPRITES)
    tiles = _decode_frames(
        video, [round(k * (frames - 1) / max(1, count - 1)) for k in range(count)], SPRITE_SIDE
    )
    width, height = tiles[0].size
    sheet = Image.new("RGB", (width * min(count, COLUMNS), height * math.ceil(count / COLUMNS)))
    for k, tile in enumerate(tiles):
        sheet.paste(tile, (k % COLUMNS * width, k // COLUMNS * height))
    return _encode(sheet, "JPEG")


def _decode_frames(video: IO[bytes], wanted: list[int], side: int) -> list[Image.Image]:
    pictures = []
    with av.open(video, "r", format="mp4") as file:
        for index, frame in enumerate(itertools.islice(file.decode(video=0), wanted[-1] + 1)):
            if index in wanted:
                pictures.append(frame.to_image())
                pictures[-1].thumbnail((side, side))
    return pictures


def _encode(picture: Image.Image, image_format: str) -> bytes:
    file = io.BytesIO()
    picture.save(file, image_format, quality=85)
    return file.getvalue()
