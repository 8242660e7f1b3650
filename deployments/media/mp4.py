"""Writes MP4 files that every player opens: H.264 yuv420p tagged BT.709, AAC audio, and faststart."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from models.errors import Refused

# Without cpu-independent, x264 on a CPU with AVX-512 can give other bytes for the same frames.
X264 = {"crf": "17", "preset": "veryfast", "x264-params": "cpu-independent=1"}
# x264 holds about 15 frames to look ahead, which takes 1.3 GB at 4096x4096. Above 4K it holds fewer.
_4K_PIXELS = 4096 * 2160
_ABOVE_4K = {"x264-params": f"{X264['x264-params']}:rc-lookahead=2:bframes=1"}
_BT709 = 1  # the BT.709 matrix in ITU-T H.273, which PyAV has no constant for


def frame_rate(fps: float) -> Fraction:
    """The rate as a fraction: 12.5 and 29.97 stay exact, and 29.97003 becomes 30000/1001."""
    return Fraction(fps).limit_denominator(1001)


def check_even(width: int, height: int) -> None:
    for name, side in {"output_width": width, "output_height": height}.items():
        if side % 2:
            raise Refused(f"{name} must be even for H.264: {side - 1} or {side + 1}, not {side}", name)


def encoder_bytes(size: tuple[int, int], frames: int) -> int:
    """The most memory that an `Mp4Writer` takes. It was measured, and grows until the lookahead is full."""
    pixels = size[0] * size[1]
    return pixels * min(12 + 8 * frames, 44 if pixels > _4K_PIXELS else 82)


def x264_options(size: tuple[int, int]) -> dict[str, str]:
    return X264 | _ABOVE_4K if size[0] * size[1] > _4K_PIXELS else X264


def aac_rate(rate: int) -> int:
    """The lowest of AAC's sample rates that loses nothing of this one."""
    rates = av.Codec("aac", "w").audio_rates or [rate]
    return min((r for r in rates if r >= rate), default=max(rates))


def set_picture_format(stream: av.VideoStream, size: tuple[int, int]) -> None:
    """Sets the stream up for the frames of `to_yuv`."""
    stream.width, stream.height = size
    stream.pix_fmt = "yuv420p"
    codec = stream.codec_context
    codec.colorspace, codec.color_range = _BT709, ColorRange.MPEG
    codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709


def to_yuv(scaler: VideoReformatter, rgb: np.ndarray, size: tuple[int, int]) -> av.VideoFrame:
    return scaler.reformat(
        av.VideoFrame.from_ndarray(rgb, "rgb24"),
        *size,
        "yuv420p",
        dst_colorspace=Colorspace.ITU709,
        dst_color_range=ColorRange.MPEG,
        interpolation="BICUBIC",
    )


class Mp4Writer:
    """Call `add_audio` first if there is audio, then `add_frames` for each chunk, then `finish`."""

    def __init__(self, path: Path, size: tuple[int, int], fps: float) -> None:
        self.path, self.frames = path, 0
        self._rate = frame_rate(fps)
        self._file = av.open(str(path), "w", format="mp4", options={"movflags": "+faststart"})
        self._scaler = VideoReformatter()
        self._video = self._file.add_stream("libx264", self._rate, options=x264_options(size))
        set_picture_format(self._video, size)

    def add_audio(self, samples: np.ndarray, rate: int, frames: int) -> None:
        """`samples` is [channels, time]. It is cut, or padded with silence, to last as long as `frames`."""
        length = round(frames / self._rate * rate)
        track = np.zeros((len(samples), length), np.float32)
        track[:, : samples.shape[1]] = samples[:, :length]
        layout = "mono" if len(samples) == 1 else "stereo"
        stream = self._file.add_stream("aac", aac_rate(rate), layout=layout, bit_rate=96_000 * len(samples))
        audio = av.AudioFrame.from_ndarray(track, "fltp", layout)
        audio.sample_rate, audio.pts, audio.time_base = rate, 0, Fraction(1, rate)
        self._file.mux([*stream.encode(audio), *stream.encode(None)])

    def add_frames(self, pixels: np.ndarray) -> None:
        """`pixels` is uint8 RGB, [frames, height, width, 3]."""
        for rgb in pixels:
            frame = to_yuv(self._scaler, rgb, (self._video.width, self._video.height))
            frame.pts, frame.time_base = self.frames, 1 / self._rate
            self._file.mux(self._video.encode(frame))
            self.frames += 1

    def finish(self) -> None:
        self._file.mux(self._video.encode(None))
        self._file.close()

    def close(self) -> None:
        self._file.close()
