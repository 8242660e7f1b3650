"""Samples frames from a video file at even times, as a player would show them."""

import itertools
import math
import threading
from collections import deque
from contextlib import AbstractContextManager

from PIL import Image

from deployments.media.animations import open_animation
from deployments.media.frames import Video, open_with_ffmpeg
from deployments.media.media_file import MediaFile
from models.errors import Stopped
from models.vlm.chat import VideoPart

MIN_SAMPLES = 4  # however short the video


def open_video(source: MediaFile) -> AbstractContextManager[Video]:
    """Check the file's length and limits. Its frames are then decoded as they are iterated."""
    return open_animation(source) or open_with_ffmpeg(source)


def sample_video(
    data: bytes, fps: float, max_frames: int, side: int, stop: threading.Event | None = None
) -> VideoPart:
    """Evenly spaced frames, `fps` a second up to `max_frames`, each within `side` pixels a side.

    Every frame is decoded, so that damage is found, but only those chosen are kept.
    """
    pictures: list[Image.Image] = []
    times: list[float] = []
    with open_video(data) as video:
        count = min(max(math.ceil(video.seconds * fps - 0.01), MIN_SAMPLES), max_frames)
        wanted = deque(video.seconds * k / count for k in range(count))
        for frame, following in itertools.pairwise(itertools.chain(video.frames, [None])):
            assert frame is not None
            if stop and stop.is_set():
                raise Stopped
            chosen = video.frame_count <= count
            while wanted and (following is None or wanted[0] < following.time - 1e-4):
                chosen = True
                wanted.popleft()
            if chosen and len(pictures) < count:
                picture = frame.render(side)
                pictures.append(letterbox(picture, pictures[0].size) if pictures else picture)
                times.append(frame.time)
    return VideoPart(pictures, times, video.seconds)


def letterbox(picture: Image.Image, size: tuple[int, int]) -> Image.Image:
    """Fit a frame to the first one's size, since a stream's size can change midway."""
    scale = min(size[0] / picture.width, size[1] / picture.height)
    fitted = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    if size[0] - fitted[0] <= 2 and size[1] - fitted[1] <= 2:  # the same shape, but for rounding
        return picture.resize(size)
    canvas = Image.new(picture.mode, size)
    canvas.paste(picture.resize(fitted), ((size[0] - fitted[0]) // 2, (size[1] - fitted[1]) // 2))
    return canvas
