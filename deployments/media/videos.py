"""Samples frames from a video file at even times, as a player would show them."""

import io
import math
import struct
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, Interpolation, VideoReformatter
from PIL import Image

from deployments.media.pictures import flatten
from models.errors import Refused, Stopped
from models.vlm.chat import VideoPart

MAX_FRAME_PIXELS = 36_000_000  # 8K
MAX_SECONDS = 3600
MAX_FRAMES = 216_000
MAX_TOTAL_PIXELS = 40_000_000_000  # to decode: ten minutes of 1080p at 30 fps
MIN_SAMPLES = 4  # however short the video

# An allowlist, because FFmpeg also opens playlists, which name other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,apng,ivf,yuv4mpegpipe"
_AUDIO_FORMATS = ("mp3", "wav", "flac", "aac")  # opened only so that the error can say "no video stream"
_TRUNCATED = "the video is truncated or damaged"


@dataclass(frozen=True)
class _Length:
    frames: int
    seconds: float


def sample_video(
    data: bytes, fps: float, max_frames: int, side: int, stop: threading.Event | None = None
) -> VideoPart:
    """Evenly spaced frames, `fps` a second up to `max_frames`, each within `side` pixels a side.

    Every frame is decoded, so that damage is found, but only those chosen are kept.
    """
    if data.startswith(b"GIF8") and not data.rstrip(b"\0").endswith(b";"):  # FFmpeg just stops at the cut
        raise Refused(f"{_TRUNCATED}: the GIF has no end mark")
    with _open(data) as (container, stream):
        length = _measure(container, stream, len(data))
    count = min(max(math.ceil(length.seconds * fps - 0.01), MIN_SAMPLES), max_frames)
    wanted = deque(length.seconds * k / count for k in range(count))
    frames: list[Image.Image] = []
    times: list[float] = []
    converter = VideoReformatter()  # shared, because its tables for HDR take a second to build
    with _open(data) as (container, stream):
        for frame, start, end in _timed_frames(container, stream):
            if stop and stop.is_set():
                raise Stopped
            chosen = length.frames <= count and len(frames) < count
            while wanted and wanted[0] < end - 1e-4:
                chosen = len(frames) < count
                wanted.popleft()
            if chosen:
                picture = _to_picture(frame, stream, side, converter)
                frames.append(picture.resize(frames[0].size) if frames else picture)  # sizes can change
                times.append(start)
    if not frames:
        raise Refused(f"{_TRUNCATED}: it has no frames")
    return VideoPart(frames, times, length.seconds)


@contextmanager
def _open(data: bytes) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    options = {
        "format_whitelist": ",".join([_CONTAINERS, *_AUDIO_FORMATS]),
        "protocol_whitelist": "none",
        "max_pixels": str(2 * MAX_FRAME_PIXELS),  # opening a file may decode a frame
    }
    try:
        container = av.open(io.BytesIO(data), "r", options=options, metadata_errors="replace")
    except (av.FFmpegError, OSError, ValueError):
        raise Refused(
            "the file is not a video in a supported format (MP4, MOV, WebM, MKV, AVI, MPEG-TS, GIF, ...), "
            "or it is truncated or damaged"
        ) from None
    with container:
        streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
        if not streams:
            raise Refused("the file has no video stream")
        stream = next((s for s in streams if s.disposition & Disposition.default), streams[0])
        if stream.codec_context is None:
            raise Refused("the video's codec is not supported; send H.264, HEVC, VP9 or AV1")
        stream.codec_context.options = {"max_pixels": options["max_pixels"]}
        try:
            yield container, stream
        except (av.FFmpegError, OSError) as error:
            raise Refused(f"{_TRUNCATED}: {error.strerror}") from None


def _measure(container: InputContainer, stream: av.VideoStream, size: int) -> _Length:
    """Count frames and seconds from the packets, because a header's duration can be missing or wrong."""
    if any(entry.pos + entry.size > size for entry in stream.index_entries):
        raise Refused(f"{_TRUNCATED}: its index points past the end of the file")
    frames, first, last, latest, reached = 0, math.inf, -math.inf, -math.inf, 0.0
    for packet in container.demux():
        start = None if packet.pts is None else float(packet.pts * packet.time_base)
        length = float(packet.duration * packet.time_base) if packet.duration else 0
        reached = max(reached, (start or 0) + length)
        if packet.stream is not stream or not packet.size or packet.is_discard:
            continue
        if packet.is_corrupt:
            raise Refused(f"{_TRUNCATED}: frame {frames} is incomplete")
        start = max(last, 0) if start is None else start
        first = min(first, start)
        if start >= latest:
            latest, last = start, start + (length or _frame_duration(stream))
        frames += 1
        _check_limits(stream.width, stream.height, frames, last - first)
    if not frames:
        raise Refused(f"{_TRUNCATED}: it has no frames")

    # These formats keep their index at the end, so only the header's duration reveals truncation.
    declared = 0.0
    if container.format.name in ("matroska,webm", "flv"):
        declared = (container.duration or 0) / av.time_base
    elif container.format.name == "avi":
        declared = stream.frames * _frame_duration(stream)
    reached = max(reached, last)
    if declared - reached > max(0.25, 2 * (last - first) / frames):
        raise Refused(f"{_TRUNCATED}: it should last {declared:.1f} s but ends at {reached:.1f} s")
    return _Length(frames, last - first)


def _check_limits(width: int, height: int, frames: int, seconds: float) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise Refused(f"the video is too large: {width}x{height}; the limit is {MAX_FRAME_PIXELS:,} pixels")
    if seconds > MAX_SECONDS or frames > MAX_FRAMES:
        raise Refused(
            f"the video is too long; the limits are {MAX_SECONDS} seconds and {MAX_FRAMES:,} frames"
        )
    if width * height * frames > MAX_TOTAL_PIXELS:
        most = MAX_TOTAL_PIXELS // (width * height)
        raise Refused(f"the video is too long; at {width}x{height} the limit is {most:,} frames")


def _frame_duration(stream: av.VideoStream) -> float:
    return float(1 / (stream.average_rate or stream.guessed_rate or 25))


def _timed_frames(
    container: InputContainer, stream: av.VideoStream
) -> Iterator[tuple[av.VideoFrame, float, float]]:
    """Each frame, with when it appears and when the next does. The first appears at 0."""
    previous, since, origin = None, 0.0, None
    for count, frame in enumerate(container.decode(stream), 1):
        if frame.is_corrupt:
            raise Refused(f"{_TRUNCATED} at {since:.1f} s")
        _check_limits(frame.width, frame.height, count, since)
        time = since + _frame_duration(stream) if previous else 0.0
        if frame.pts is not None and container.format.name != "avi":  # AVI has no presentation times
            origin = frame.time if origin is None else origin
            time = max(since, frame.time - origin)
        if previous:
            yield previous, since, time
        previous, since = frame, time
    if previous:
        yield previous, since, math.inf


def _to_picture(
    frame: av.VideoFrame, stream: av.VideoStream, side: int, converter: VideoReformatter
) -> Image.Image:
    width = frame.width * float(stream.sample_aspect_ratio or 1)
    scale = min(1, side / max(width, frame.height))
    hdr = frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
    untagged_hd = frame.colorspace == 2 and (
        frame.width >= 1280 or frame.height > 576
    )  # players assume BT.709
    rgba = converter.reformat(
        frame,
        max(1, round(width * scale)),
        max(1, round(frame.height * scale)),
        "rgba",
        src_colorspace=Colorspace.ITU709 if untagged_hd else None,
        src_color_range=frame.color_range,
        interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT,
        dst_color_trc=ColorTrc.BT709 if hdr else None,
        dst_color_primaries=ColorPrimaries.BT709 if hdr else None,
        threads=1,
    )
    return _apply_display_matrix(flatten(Image.fromarray(rgba.to_ndarray())), frame)


def _apply_display_matrix(picture: Image.Image, frame: av.VideoFrame) -> Image.Image:
    """The display matrix sends (x, y) to (ax + cy, bx + dy). It can mirror as well as turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return picture
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if abs(b) > abs(a):
        picture, a, d = picture.transpose(Image.Transpose.TRANSPOSE), c, b
    if a < 0:
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if d < 0:
        picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return picture
