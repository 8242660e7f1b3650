"""Reads a video that a clip is made from: what it is, its frames at a chosen rate, and its sound."""

import itertools
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from deployments.media import formats, frame_rates, webp_frames
from deployments.media.frames import Frame, Video, size_within
from deployments.media.media_file import MediaFile, head, open_file
from deployments.media.pictures import FORMATS, decoding_errors
from deployments.media.source_sound import decode_sound, sound_format
from deployments.media.videos import letterbox, open_video

Render = Callable[[Frame, int], Image.Image]


@dataclass(frozen=True)
class VideoInfo:
    size: tuple[int, int]  # as displayed
    fps: float
    seconds: float
    frame_count: int  # in the file. If its rate varies, `count_frames_at` gives another number
    sound: tuple[int, int] | None  # the sample rate and the channels of `sound_of`


def probe_video(source: MediaFile) -> VideoInfo:
    """Checks the limits, and decodes only the first frame. Damage further on is found when that is read."""
    with open_video(source) as video:
        size = size_within(next(video.frames).size, math.inf)
        sound = sound_format(source) if video.segments else None
        return VideoInfo(size, frame_rates.nominal_rate(video), video.seconds, video.frame_count, sound)


def is_video(source: MediaFile) -> bool:
    """False for a still picture, of which only the header is checked."""
    start = head(source)
    name = formats.identify(start, formats.PICTURES)
    if name and not (name == "WebP" and webp_frames.is_animated(start)):
        with open_file(source) as file, decoding_errors(start, "image"):
            picture = Image.open(file, formats=FORMATS)
            # The pages of a TIFF, and the second picture in a phone's JPEG or HEIC, are not frames.
            if name == "HEIF":
                moves = b"msf1" in start[: int.from_bytes(start[:4])]
            else:
                moves = name in ("GIF", "PNG", "AVIF") and getattr(picture, "is_animated", False)
        if not moves:
            return False
    with open_video(source) as video:
        return not name or video.frame_count > 1


def frames_at(source: MediaFile, fps: float, side: int) -> Generator[Image.Image, None, None]:
    """What a player shows at 0, 1 / fps and so on, as RGB of one size, at most `side` pixels a side."""
    return render_at(source, fps, side, _picture)


def count_frames_at(source: MediaFile, fps: float) -> int:
    """How many frames `frames_at` gives."""
    with open_video(source) as video:
        return _Clock(video, fps).count


def last_frames(source: MediaFile, count: int, fps: float, side: int) -> list[Image.Image]:
    """The last `count` of `frames_at`, or all if there are fewer."""
    return list(render_at(source, fps, side, _picture, last=count))


def sound_of(source: MediaFile) -> Iterator[tuple[np.ndarray, int]]:
    """Pieces of float32 [channels, samples] with their rate, from the first frame to no later than the end.

    There are none if the video has no sound.
    """
    with open_video(source) as video:
        segments = video.segments
    if segments:
        yield from decode_sound(source, segments)


def render_at(
    source: MediaFile, fps: float, side: int, render: Render, last: int | None = None
) -> Generator[Image.Image, None, None]:
    """`frames_at`, with any way to draw a frame. Frames that are not wanted are decoded but not drawn."""
    with open_video(source) as video:
        clock = _Clock(video, fps)
        size: tuple[int, int] | None = None
        done = 0 if last is None else max(0, clock.count - last)
        for frame, following in itertools.pairwise(itertools.chain(video.frames, [None])):
            assert frame is not None
            size = size or size_within(frame.size, side)
            end = min(clock.ticks_before(following.time), clock.count) if following else clock.count
            if end > done:
                picture = letterbox(render(frame, side), size)
                yield from (picture.copy() for _ in range(end - done - 1))
                yield picture
                done = end


def _picture(frame: Frame, side: int) -> Image.Image:
    return frame.render(side)


class _Clock:
    """Ticks `fps` times a second through a video, whose times it first rids of their rounding."""

    def __init__(self, video: Video, fps: float) -> None:
        self._fps, self._rounding = fps, frame_rates.rounding(video)
        # The times of a short video fit several rates, and the caller may know which it was made at.
        self._rate = fps if frame_rates.has_rate(video, fps) else frame_rates.constant_rate(video)
        # Both the start and the length of the last frame are rounded.
        self.count = max(1, self._ticks(video.seconds, 2 * self._rounding))
        if self._rate == fps:
            self.count = max(self.count, video.frame_count)

    def ticks_before(self, time: float) -> int:
        return self._ticks(time, self._rounding)

    def _ticks(self, time: float, rounding: float) -> int:
        if self._rate and abs(time - (exact := round(time * self._rate) / self._rate)) <= rounding:
            return math.ceil(exact * self._fps - 1e-6)
        return math.ceil(time * self._fps - min(rounding / 2 * self._fps + 1e-6, 0.5))
