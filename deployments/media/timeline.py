"""Works out when each frame of a video is shown, from its packets alone, and enforces the size limits.

A header's duration can be missing or wrong. Reading the packets is quick, since nothing is decoded, so
a video that is too long or truncated is refused before any real work.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import av
from av.container import InputContainer

from models.errors import Refused

MAX_FRAME_PIXELS = 36_000_000  # 8K
MAX_SECONDS = 3600
MAX_FRAMES = 216_000
MAX_TOTAL_PIXELS = 40_000_000_000  # to decode: ten minutes of 1080p at 30 fps

TRUNCATED = "the video is truncated or damaged"

_MAX_PAUSE_S = 10  # in a transport stream, a longer gap is a join; the ffmpeg command has the same rule
_FLAG_DELAY = 2  # at a break in MPEG-TS, FFmpeg marks as corrupt the packet this many before it


@dataclass
class Segment:
    """A run of frames whose timestamps are continuous. Only a joined stream has more than one."""

    first_packet: int  # decoding starts at this video packet, the run's first keyframe
    end_packet: int
    times: list[float] = field(default_factory=list)  # each frame's timestamp, in seconds
    end: float = -math.inf  # when its last frame stops being shown

    @property
    def seconds(self) -> float:
        return self.end - min(self.times)


@dataclass(frozen=True, slots=True)
class _Packet:
    pts: float | None
    dts: float | None
    duration: float
    keyframe: bool
    corrupt: bool
    hidden: bool  # an edit list leaves it out, but other frames may refer to it


def check_limits(width: int, height: int, frames: int, seconds: float) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise Refused(f"the video is too large: {width}x{height}; the limit is {MAX_FRAME_PIXELS:,} pixels")
    if seconds > MAX_SECONDS or frames > MAX_FRAMES:
        raise Refused(
            f"the video is too long; the limits are {MAX_SECONDS} seconds and {MAX_FRAMES:,} frames"
        )
    if width * height * frames > MAX_TOTAL_PIXELS:
        most = MAX_TOTAL_PIXELS // (width * height)
        raise Refused(f"the video is too long; at {width}x{height} the limit is {most:,} frames")


def frame_duration(stream: av.VideoStream) -> float:
    return float(1 / (stream.average_rate or stream.guessed_rate or 25))


def demux(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet]:
    """The packets of every stream, less empty ones.

    When a transport stream's video moves to another PID, FFmpeg holds the old PID's last frame back until
    the end of the file. That frame is left out.
    """
    position = 0
    for packet in container.demux():
        if container.format.name == "mpegts" and packet.stream is stream and packet.pos is not None:
            if packet.pos < position:
                continue
            position = packet.pos
        if packet.size:
            yield packet


def read_timeline(container: InputContainer, stream: av.VideoStream, file_size: int) -> list[Segment]:
    if any(entry.pos + entry.size > file_size for entry in stream.index_entries):
        raise Refused(f"{TRUNCATED}: its index points past the end of the file")
    packets, file_end = _read_packets(container, stream)
    joinable = container.format.name in ("mpegts", "mpeg")  # files of these can simply be concatenated
    joins = list(_find_joins(packets)) if joinable else []
    # An animated picture always decodes from its first frame, however that is marked.
    has_keyframes = container.format.name not in ("gif", "apng") and any(p.keyframe for p in packets)
    segments = []
    for start, end in zip([0, *joins], [*joins, len(packets)], strict=True):
        # A recording that starts mid-GOP cannot be decoded until its first keyframe.
        start = next((i for i in range(start, end) if packets[i].keyframe or not has_keyframes), end)
        segment = _time_segment(packets, Segment(start, end), joinable)
        if segment.times:
            segments.append(segment)
    if not segments:
        raise Refused(f"{TRUNCATED}: it has no frames")
    frames, seconds = sum(len(s.times) for s in segments), sum(s.seconds for s in segments)
    check_limits(stream.width, stream.height, frames, seconds)

    # These formats keep their index at the end, so only the header's duration reveals truncation.
    declared = 0.0
    if container.format.name in ("matroska,webm", "flv"):
        declared = (container.duration or 0) / av.time_base
    elif container.format.name == "avi":
        declared = stream.frames * frame_duration(stream)
    reached = max(file_end, segments[-1].end)
    if declared - reached > max(0.25, 2 * seconds / frames):
        raise Refused(f"{TRUNCATED}: it should last {declared:.1f} s but ends at {reached:.1f} s")
    return segments


def _read_packets(container: InputContainer, stream: av.VideoStream) -> tuple[list[_Packet], float]:
    """The video's packets in decoding order, and the time at which the last stream of any kind ends."""
    packets: list[_Packet] = []
    file_end = 0.0
    for packet in demux(container, stream):
        pts, dts, duration = (
            None if ticks is None else float(ticks * packet.time_base)
            for ticks in (packet.pts, packet.dts, packet.duration)
        )
        file_end = max(file_end, (pts or 0) + (duration or 0))
        if packet.stream is not stream:
            continue
        if not packets and packet.has_sidedata("encryption_info"):
            raise Refused("encrypted (DRM) video is unsupported")
        duration = duration or frame_duration(stream)
        packets.append(_Packet(pts, dts, duration, packet.is_keyframe, packet.is_corrupt, packet.is_discard))
        check_limits(stream.width, stream.height, len(packets), 0)
    return packets, file_end


def _find_joins(packets: list[_Packet]) -> Iterator[int]:
    """The packets at which one file ends and another begins, with timestamps that restart or jump."""
    gaps = dict(_gaps(packets))
    # A variable frame rate leaves gaps before any kind of frame, and joins only before keyframes.
    steady = all(packets[index].keyframe for index in gaps) and not all(p.keyframe for p in packets)
    for index, gap in gaps.items():
        packet = packets[index]
        broken = any(p.corrupt for p in packets[max(0, index - _FLAG_DELAY) : index])
        if packet.keyframe:
            is_join = steady or broken or gap < -packet.duration or gap > _MAX_PAUSE_S
        else:  # the next file starts mid-GOP
            is_join = gap < -1 or (broken and gap > _MAX_PAUSE_S)
        if is_join:
            yield index


def _gaps(packets: list[_Packet]) -> Iterator[tuple[int, float]]:
    """Each packet that does not follow on from the one before, and how many seconds late it is."""
    expected = None
    for index, packet in enumerate(packets):
        if packet.dts is not None:
            if expected is not None and abs(packet.dts - expected) > packet.duration / 2:
                yield index, packet.dts - expected
            expected = packet.dts
        if expected is not None:
            expected += packet.duration


def _time_segment(packets: list[_Packet], segment: Segment, joinable: bool) -> Segment:
    latest = -math.inf
    for index in range(segment.first_packet, segment.end_packet):
        packet = packets[index]
        if packet.hidden:
            continue
        if packet.corrupt and not (joinable and _precedes_join(packets, index, segment)):
            raise Refused(f"{TRUNCATED}: frame {index} is incomplete")
        time = max(segment.end, 0) if packet.pts is None else packet.pts
        segment.times.append(time)
        if time >= latest:
            latest, segment.end = time, time + packet.duration
    return segment


def _precedes_join(packets: list[_Packet], index: int, segment: Segment) -> bool:
    """Whether a join explains why this packet is marked as corrupt.

    Joining files breaks MPEG-TS's continuity counter, just as losing data does, but the next file starts
    with a keyframe or with other timestamps. If a frame really is incomplete, the decoder says so.
    """
    after = index + _FLAG_DELAY
    return after < len(packets) and (packets[after].keyframe or after >= segment.end_packet)
