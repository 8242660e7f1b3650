"""Reads animated WebP and AVIF as video, with Pillow.

FFmpeg cannot decode animated WebP, and it would leave out an AVIF's alpha and crop. It does read GIF
and APNG.
"""

import io
import itertools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from PIL import Image

from deployments.media import formats, headers, webp_frames
from deployments.media.colour import ColourSpace
from deployments.media.containers import open_stream
from deployments.media.frames import Frame, Video
from deployments.media.media_file import MediaFile, head, open_file
from deployments.media.pictures import alpha_of, as_displayed, decoding_errors, displayed_size, load_picture
from deployments.media.timeline import MAX_FRAME_PIXELS, TRUNCATED, check_limits, read_timeline
from models.errors import Refused
from models.vlm.chat import downscale


def open_animation(source: MediaFile) -> AbstractContextManager[Video] | None:
    """None if the file is one for FFmpeg."""
    start = head(source)
    name = formats.identify(start, formats.PICTURES)
    if name == "WebP":
        return _open_webp(source) if webp_frames.is_animated(start) else None
    brands = start[8 : min(int.from_bytes(start[:4]), 256)] if name in ("AVIF", "HEIF") else b""
    if brands and not re.search(b"avis|msf1|hev[cx]", brands):  # a still, of which FFmpeg might give one tile
        return nullcontext(_still(load_picture(_whole(source))))
    return nullcontext(_avif(_whole(source))) if b"avis" in brands else None


def _whole(source: MediaFile) -> bytes:
    """libavif and libheif, as Pillow calls them, decode only from memory."""
    with open_file(source) as file:
        return file.read()


def _still(picture: Image.Image) -> Video:
    check_limits(picture.width, picture.height, 1, 1)
    frame = Frame(0.0, picture.size, partial(downscale, picture), lambda side: None)
    return Video([0.0], 1.0, iter([frame]))


@contextmanager
def _open_webp(source: MediaFile) -> Iterator[Video]:
    with open_file(source) as file:
        animation = webp_frames.WebpAnimation(file)
        *times, seconds = itertools.accumulate(animation.durations, initial=0.0)
        check_limits(*animation.size, len(times), seconds)
        space = ColourSpace(icc_profile=animation.info.get("icc_profile") or None)
        yield Video(times, seconds, _frames(animation.pictures(), times, head(source), space, None))


def _avif(data: bytes) -> Video:
    with decoding_errors(data, "video", MAX_FRAME_PIXELS):
        picture = Image.open(io.BytesIO(data), formats=["AVIF"])
        space, box = headers.colour_space(picture, data), headers.crop_box(picture, data)
    count = getattr(picture, "n_frames", 1)
    check_limits(picture.width, picture.height, count, 0)
    with open_stream(data) as (container, stream):
        track = read_timeline(container, stream, len(data))[0]
    times = [time - track.times[0] for time in track.times]
    if len(times) != count:
        raise Refused(f"{TRUNCATED}: it has {count} frames but times for {len(times)}")
    check_limits(picture.width, picture.height, count, track.seconds)

    def pictures() -> Iterator[Image.Image]:
        for index in range(count):
            picture.seek(index)
            yield picture.copy()

    return Video(times, track.seconds, _frames(pictures(), times, data, space, box))


def _frames(
    pictures: Iterator[Image.Image],
    times: list[float],
    start: bytes,
    space: ColourSpace,
    box: headers.Box | None,
) -> Iterator[Frame]:
    def render(picture: Image.Image, side: int) -> Image.Image:
        return downscale(as_displayed(picture, space, box), side)

    def render_alpha(picture: Image.Image, side: int) -> Image.Image | None:
        alpha = alpha_of(picture, box)
        return None if alpha is None else downscale(alpha, side)

    for time in times:
        with decoding_errors(start, "video"):
            picture = next(pictures)
        yield Frame(
            time, displayed_size(picture, box), partial(render, picture), partial(render_alpha, picture)
        )
