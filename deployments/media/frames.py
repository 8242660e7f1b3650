"""Decodes a video's frames in order, each with the time at which a player would show it."""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import av
import numpy as np
from av.container import InputContainer
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import Colorspace, VideoReformatter
from PIL import Image

from deployments.media import headers
from deployments.media.colour import SRGB, ColourSpace, array_to_srgb, flatten
from deployments.media.containers import DECODER_OPTIONS, open_stream
from deployments.media.high_depth import SCALING
from deployments.media.media_file import MediaFile, file_size, mapped, open_file
from deployments.media.pictures import decoding_errors
from deployments.media.timeline import TRUNCATED, Segment, check_limits, demux, frame_duration, read_timeline
from models.errors import Refused

# WebM keeps alpha in a second bitstream, which FFmpeg's own VP8 and VP9 decoders ignore.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_MIXED_CODECS = "a joined stream whose parts use different codecs is unsupported; re-encode it as one"
_UNTAGGED = 2  # in ITU-T H.273


@dataclass(frozen=True)
class Frame:
    time: float  # the first frame's is 0
    size: tuple[float, float]  # as displayed, which pixels that are not square can make fractional
    render: Callable[[int], Image.Image]  # makes the sRGB picture, at most this many pixels a side
    render_alpha: Callable[[int], Image.Image | None]  # the same for its opacity, if the format has any


@dataclass(frozen=True)
class Video:
    times: Sequence[float]  # of its frames, as their packets give them
    seconds: float
    frames: Iterator[Frame]
    tick: float = 0.001  # the seconds in which the file counts time
    declared_rates: Sequence[float] = ()  # what its headers suggest, which may be wrong
    segments: Sequence[Segment] = ()  # none if FFmpeg does not read it

    @property
    def frame_count(self) -> int:
        return len(self.times)


def size_within(size: tuple[float, float], side: float) -> tuple[int, int]:
    scale = min(1, side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


@contextmanager
def open_with_ffmpeg(source: MediaFile) -> Iterator[Video]:
    with open_stream(source) as (container, stream):
        segments = read_timeline(container, stream, file_size(source))
    with open_stream(source) as (container, stream):
        frames = _Decoder(container, stream, source).frames(segments)
        first = next(frames)  # only now is it known which frames the video starts with
        times: list[float] = []
        seconds = 0.0
        for segment in segments:
            shift = seconds - min(segment.times)
            times.extend(time + shift for time in sorted(segment.times))
            seconds += segment.seconds
        # An animated picture declares no rate, and FFmpeg guesses one from its first few frames.
        rates = [] if container.format.name in ("gif", "apng") else [stream.guessed_rate, stream.average_rate]
        declared, tick = [float(rate) for rate in rates if rate], float(stream.time_base or 0)
        yield Video(times, seconds, itertools.chain([first], frames), tick, declared, segments)


class _Decoder:
    def __init__(self, container: InputContainer, stream: av.VideoStream, source: MediaFile) -> None:
        self._stream, self._format = stream, container.format.name
        self._packets = enumerate(packet for packet in demux(container, stream) if packet.stream is stream)
        self._codec = _alpha_decoder(stream) or stream.codec_context
        self._reformatter = VideoReformatter()
        self._display_matrix: bytes | None = None
        self._space: ColourSpace | None = None  # the whole file's, where frames do not carry it
        if self._format == "apng":
            with open_file(source) as file, mapped(source) as data, decoding_errors(data, "video"):
                self._space = headers.colour_space(Image.open(file, formats=["PNG"]), data)

    def frames(self, segments: list[Segment]) -> Iterator[Frame]:
        """Play the segments one after another."""
        count, offset = 0, 0.0
        for segment in segments:
            origin, time = None, None
            for frame in self._decode(segment, joined=len(segments) > 1):
                if frame.is_corrupt:
                    raise Refused(f"{TRUNCATED} at {offset + (time or 0):.1f} s")
                if frame.pts is None or self._format == "avi":  # AVI has no presentation times
                    time = 0.0 if time is None else time + frame_duration(self._stream)
                else:
                    timestamp = float(frame.pts * (self._stream.time_base or 0))
                    if origin is None:
                        origin = timestamp - (time or 0)
                        if not count:  # the B-frames that lead an open GOP refer to what was cut off
                            segment.times = [t for t in segment.times if t >= origin] or segment.times
                    time = max(time or 0, timestamp - origin)
                count += 1
                check_limits(frame.width, frame.height, count, offset + time)
                yield self._frame(frame, offset + time)
            if time is None:
                raise Refused(_MIXED_CODECS if len(segments) > 1 else f"{TRUNCATED}: it has no frames")
            offset += segment.seconds

    def _decode(self, segment: Segment, joined: bool) -> Iterator[av.VideoFrame]:
        started = False
        for index, packet in self._packets:
            if index == segment.first_packet and self._codec is not self._stream.codec_context:
                for frame in self._stream.decode(packet):  # only this decoder knows the container's rotation
                    self._display_matrix = _display_matrix(frame)
            if index >= segment.first_packet:
                try:
                    frames = self._codec.decode(packet)
                except av.FFmpegError:
                    if joined and not started:
                        raise Refused(_MIXED_CODECS) from None
                    raise
                started = started or bool(frames)
                yield from frames
            if index == segment.end_packet - 1:
                break
        yield from self._codec.decode(None)
        self._codec.flush_buffers()

    def _pixel_aspect(self) -> float:
        # A transport stream's pixel shape can change at a join, and only the decoder follows that.
        source = self._codec if self._format == "mpegts" else self._stream
        return float(source.sample_aspect_ratio or 1)

    def _frame(self, frame: av.VideoFrame, time: float) -> Frame:
        size = frame.width * self._pixel_aspect(), float(frame.height)
        matrix = _display_matrix(frame) or self._display_matrix
        return Frame(
            time,
            (size[1], size[0]) if _is_transposed(matrix) else size,
            partial(self._render, frame, size, matrix),
            partial(self._render_alpha, frame, size, matrix),
        )

    def _render_alpha(
        self, frame: av.VideoFrame, size: tuple[float, float], matrix: bytes | None, side: int
    ) -> Image.Image | None:
        if not (frame.format.has_palette or any(part.is_alpha for part in frame.format.components)):
            return None
        rgba = self._reformatter.reformat(
            frame, *size_within(size, side), "rgba", interpolation=SCALING, threads=1
        ).to_ndarray()
        return _apply_display_matrix(Image.fromarray(rgba).getchannel("A"), matrix)

    def _render(
        self, frame: av.VideoFrame, size: tuple[float, float], matrix: bytes | None, side: int
    ) -> Image.Image:
        space = self._space or ColourSpace.from_cicp(frame.color_primaries, frame.color_trc)
        rgba = self._reformatter.reformat(
            frame,
            *size_within(size, side),
            "rgba64le" if space.needs_high_depth else "rgba",
            src_colorspace=_assumed_matrix(frame, space),
            src_color_range=frame.color_range,
            interpolation=SCALING,
            threads=1,
        ).to_ndarray()
        if space.needs_high_depth:
            alpha = (rgba[..., 3] // 256).astype(np.uint8)
            rgba, space = np.dstack([array_to_srgb(rgba[..., :3], space), alpha]), SRGB
        picture = flatten(Image.fromarray(rgba), space)
        return _apply_display_matrix(picture, matrix)


def _alpha_decoder(stream: av.VideoStream) -> VideoCodecContext | None:
    own = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if not has_alpha or own.name not in _ALPHA_DECODERS:
        return None
    if own.format and own.format.components[0].bits > 8:  # PyAV's libvpx is built for 8 bits only
        raise Refused(
            "VP9 with both alpha and more than 8 bits is unsupported; send 8-bit VP9 or ProRes 4444"
        )
    codec = av.CodecContext.create(_ALPHA_DECODERS[own.name], "r")
    assert isinstance(codec, VideoCodecContext)
    codec.options = dict(DECODER_OPTIONS)
    codec.color_primaries, codec.color_trc = own.color_primaries, own.color_trc
    codec.colorspace, codec.color_range = own.colorspace, own.color_range
    return codec


def _assumed_matrix(frame: av.VideoFrame, space: ColourSpace) -> Colorspace | None:
    """The YCbCr matrix that players assume for an untagged video. FFmpeg always assumes BT.601."""
    if frame.colorspace != _UNTAGGED:
        return None
    if space.is_hdr:
        return Colorspace.BT2020
    return Colorspace.ITU709 if frame.width >= 1280 or frame.height > 576 else None


def _display_matrix(frame: av.VideoFrame) -> bytes | None:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return None if matrix is None else bytes(matrix)


def _is_transposed(matrix: bytes | None) -> bool:
    a, b = struct.unpack_from("2i", matrix) if matrix else (1, 0)
    return abs(b) > abs(a)


def _apply_display_matrix(picture: Image.Image, matrix: bytes | None) -> Image.Image:
    """The display matrix sends (x, y) to (ax + cy, bx + dy). It can mirror as well as rotate."""
    if matrix is None:
        return picture
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    if _is_transposed(matrix):
        picture, a, d = picture.transpose(Image.Transpose.TRANSPOSE), c, b
    if a < 0:
        picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if d < 0:
        picture = picture.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return picture
