"""Reads animated WebP and AVIF as video, with Pillow.

FFmpeg cannot decode animated WebP, and it would leave out an AVIF's alpha and crop. It does read GIF
and APNG.
"""

import io
import itertools
import re
from collections.abc import Iterator
from functools import partial

from PIL import Image

from deployments.media import formats, headers
from deployments.media.containers import open_stream
from deployments.media.frames import Frame, Video
from deployments.media.pictures import as_displayed, decoding_errors, load_picture
from deployments.media.timeline import MAX_FRAME_PIXELS, TRUNCATED, check_limits, read_timeline
from models.errors import Refused
from models.vlm.chat import downscale


def open_animation(data: bytes) -> Video | None:
    """None if the file is one for FFmpeg."""
    name = formats.identify(data, formats.PICTURES)
    brands = data[8 : min(int.from_bytes(data[:4]), 256)] if name in ("AVIF", "HEIF") else b""
    if brands and not re.search(b"avis|msf1|hev[cx]", brands):  # a still, of which FFmpeg might give one tile
        return _still(load_picture(data))
    if name != "WebP" and b"avis" not in brands:
        return None
    with decoding_errors(data, "video", MAX_FRAME_PIXELS):
        picture = Image.open(io.BytesIO(data), formats=["WEBP", "AVIF"])
    count = getattr(picture, "n_frames", 1)
    check_limits(picture.width, picture.height, count, 0)
    if name == "WebP":
        *times, seconds = itertools.accumulate(headers.webp_durations(data, count), initial=0.0)
        if not times:
            return None
    else:
        with open_stream(data) as (container, stream):
            track = read_timeline(container, stream, len(data))[0]
        times, seconds = [time - track.times[0] for time in track.times], track.seconds
    if len(times) != count:
        raise Refused(f"{TRUNCATED}: it has {count} frames but times for {len(times)}")
    check_limits(picture.width, picture.height, count, seconds)
    return Video(len(times), seconds, _frames(picture, data, times))


def _still(picture: Image.Image) -> Video:
    check_limits(picture.width, picture.height, 1, 1)
    return Video(1, 1.0, iter([Frame(0.0, partial(downscale, picture))]))


def _frames(picture: Image.Image, data: bytes, times: list[float]) -> Iterator[Frame]:
    with decoding_errors(data, "video"):
        space, box = headers.colour_space(picture, data), headers.crop_box(picture, data)

    def render(frame: Image.Image, side: int) -> Image.Image:
        return downscale(as_displayed(frame, space, box), side)

    for index, time in enumerate(times):
        with decoding_errors(data, "video"):
            picture.seek(index)
            frame = picture.copy()
        yield Frame(time, partial(render, frame))
