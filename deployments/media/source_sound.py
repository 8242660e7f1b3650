"""Decodes a video's sound, and keeps it in step with the frames."""

from collections.abc import Iterator, Sequence

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from deployments.media.containers import open_stream
from deployments.media.media_file import MediaFile
from deployments.media.sound_track import DOWNMIX, LAYOUTS
from deployments.media.timeline import Segment
from models.errors import Refused

MAX_SAMPLE_RATE = 384_000

# In seconds. Timestamps are rounded, and they jitter. Following each one would put clicks in the sound.
_START_SLACK, _SLACK = 0.0011, 0.03
_MOST_LEAD = 1.0  # by which the sound of a joined stream's part may start before its frames


def sound_format(source: MediaFile) -> tuple[int, int] | None:
    """The sample rate, and the channels once they are mixed down to two at most."""
    with open_stream(source) as (container, _):
        stream = _sound_stream(container)
        return (_checked_rate(stream.rate), min(stream.channels, 2)) if stream else None


def decode_sound(source: MediaFile, segments: Sequence[Segment]) -> Iterator[tuple[np.ndarray, int]]:
    """Sound from before or after the frames is left out, and a late start or a gap becomes silence."""
    with open_stream(source) as (container, _):
        if not (stream := _sound_stream(container)):
            return
        # AVI has no presentation times: both streams start together.
        starts = [0.0 if container.format.name == "avi" else min(part.times) for part in segments]
        index, offset = 0, 0.0  # the part that is playing, and when it starts in the whole
        given, slack = 0.0, _START_SLACK  # the seconds so far, and how far a timestamp may be from them
        expected: float | None = None
        for timestamp, samples, rate in _pieces(container, stream):
            if timestamp is None:
                timestamp = starts[0] if expected is None else expected
            if (part := _part_at(timestamp, expected, index, segments, starts)) != index:
                offset += sum(segment.seconds for segment in segments[index:part])
                index, slack = part, _START_SLACK
            expected = timestamp + samples.shape[1] / rate
            end = offset + segments[index].seconds
            late = min(offset + timestamp - starts[index], end) - given
            if late > slack:
                yield from _silence(len(samples), round(late * rate), rate)
                given += round(late * rate) / rate
            skipped = round(-late * rate) if late < -slack else 0
            samples = samples[:, skipped : skipped + max(0, round((end - given) * rate))]
            if samples.size:
                yield samples, rate
                given, slack = given + samples.shape[1] / rate, _SLACK


def _part_at(
    timestamp: float, expected: float | None, index: int, segments: Sequence[Segment], starts: list[float]
) -> int:
    """The part of a joined stream that this sound is from. It changes where timestamps restart or jump."""
    if expected is None:
        moved = not starts[index] - _MOST_LEAD <= timestamp < segments[index].end
    else:
        moved = timestamp < expected - _SLACK or timestamp > max(expected + _SLACK, segments[index].end)
    later = range(index + 1, len(segments)) if moved else ()
    return next((i for i in later if starts[i] - _MOST_LEAD <= timestamp < segments[i].end), index)


def _sound_stream(container: InputContainer) -> av.AudioStream | None:
    """The track that a player would choose. A transport stream may list one that has no packets."""
    streams = [stream for stream in container.streams.audio if stream.codec_context]
    if container.streams.audio and not streams:
        raise Refused("the codec of the video's sound is unsupported; send AAC or Opus, or no sound")
    streams = [stream for stream in streams if stream.rate and stream.channels]
    return min(streams, key=lambda stream: not stream.disposition & Disposition.default, default=None)


def _pieces(
    container: InputContainer, stream: av.AudioStream
) -> Iterator[tuple[float | None, np.ndarray, int]]:
    """Each decoded frame's timestamp, samples and rate. The rate and channels can change midway."""
    converter: av.AudioResampler | None = None
    form: tuple[str, str, int] | None = None
    for frame in container.decode(stream):
        rate = _checked_rate(frame.rate)
        if converter is None or form != (frame.format.name, frame.layout.name, rate):
            form = frame.format.name, frame.layout.name, rate
            layout = LAYOUTS[min(frame.layout.nb_channels, 2)]
            converter = av.AudioResampler("fltp", layout, rate, options=DOWNMIX)
        timestamp = None if frame.pts is None else float(frame.pts * (stream.time_base or 0))
        for converted in converter.resample(frame):  # at the same rate, it holds nothing back
            yield timestamp, converted.to_ndarray(), rate


def _checked_rate(rate: int) -> int:
    if rate > MAX_SAMPLE_RATE:
        raise Refused(f"the video's sound has {rate:,} samples a second; the limit is {MAX_SAMPLE_RATE:,}")
    return rate


def _silence(channels: int, length: int, rate: int) -> Iterator[tuple[np.ndarray, int]]:
    for start in range(0, length, rate):
        yield np.zeros((channels, min(rate, length - start)), np.float32), rate
