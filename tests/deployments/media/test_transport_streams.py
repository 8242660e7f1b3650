"""MPEG streams as recorders and `cat` leave them: joined, cut anywhere, or with data lost."""

import functools
import io

import av
import numpy as np
import pytest

from deployments.media import timeline
from deployments.media.videos import open_video, sample_video
from models.errors import Refused
from tests.deployments.media.samples import ramp

FRAMES = ramp(50)
TS_PACKET = 188
OPTIONS = {
    "libx264": {"x264-params": "keyint=10:scenecut=0:b-adapt=0"},
    "libx265": {"x265-params": "keyint=10:scenecut=0:log-level=none:pools=none"},  # its GOPs are open
    "mpeg2video": {"g": "10", "bf": "2", "qmin": "1", "qmax": "1", "sc_threshold": "1000000000"},
}


@functools.cache
def part(first, end, start=0, codec="libx264", size=(64, 64), kind="mpegts", pid=256, pause=0):
    """Frames `first` to `end` at 10 fps, timed from `start` seconds, with `pause` seconds after the fifth."""
    file = io.BytesIO()
    with av.open(file, "w", kind, options={"mpegts_start_pid": str(pid)} if pid != 256 else {}) as container:
        stream = container.add_stream(codec, 10, options=dict(OPTIONS[codec]))
        stream.width, stream.height = size
        for index, pixels in enumerate(FRAMES[first:end]):
            frame = av.VideoFrame.from_ndarray(pixels).reformat(*size, "yuv420p")
            frame.pts = 10 * (start + pause * (index > 4)) + index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def numbers(video):
    return [round(frame.getpixel((32, 48))[0] / 5) for frame in video.frames]


def assert_plays(data, wanted):
    video = sample_video(data, 10, 64, 512)
    assert numbers(video) == list(wanted)
    assert video.times == pytest.approx(np.arange(len(wanted)) / 10, abs=0.01)
    assert video.duration == pytest.approx(len(wanted) / 10, abs=0.01)


def position(data, index):
    with av.open(io.BytesIO(data)) as container:
        return [packet.pos for packet in container.demux(video=0)][index]


@pytest.mark.parametrize("codec", OPTIONS)
@pytest.mark.parametrize("starts", [(1, 3), (0, 0), (1, 2), (1, 6), (0, 7200), (7200, 0)], ids=str)
def test_joined_parts_play_one_after_the_other(codec, starts):
    assert_plays(part(0, 20, starts[0], codec) + part(20, 40, starts[1], codec), range(40))


def test_a_join_that_leaves_the_continuity_counter_unbroken():
    first = part(0, 20)
    packets = [first[at : at + TS_PACKET] for at in range(0, len(first), TS_PACKET)]
    used = sum(int.from_bytes(packet[1:3]) & 0x1FFF == 256 for packet in packets)
    for start in (0, 5, 100):
        second = bytearray(part(20, 40, start))
        for at in range(0, len(second), TS_PACKET):
            if int.from_bytes(second[at + 1 : at + 3]) & 0x1FFF == 256:
                second[at + 3] = second[at + 3] & 0xF0 | (second[at + 3] + used) & 15
        assert_plays(first + second, range(40))


def test_many_short_parts():
    assert_plays(b"".join(part(first, first + 4) for first in range(0, 24, 4)), range(24))


def test_joined_program_streams():
    assert_plays(b"".join(part(at, at + 20, codec="mpeg2video", kind="vob") for at in (0, 20)), range(40))


def test_parts_may_number_their_video_differently():
    assert_plays(part(0, 30) + part(30, 36, pid=300), [*range(29), *range(30, 36)])  # see `timeline.demux`


@pytest.mark.parametrize("codec", OPTIONS)
def test_parts_of_other_sizes_are_fitted_to_the_first(codec):
    data = part(0, 10, 0, codec) + part(10, 20, 0, codec, (128, 128)) + part(20, 30, 0, codec, (64, 128))
    assert_plays(data, range(30))
    frames = sample_video(data, 1, 3, 512).frames
    assert {frame.size for frame in frames} == {(64, 64)}
    assert [frame.getpixel((2, 48))[0] for frame in frames] == pytest.approx([0, 50, 0], abs=3)


@pytest.mark.parametrize(
    "codecs", [("libx264", "libx265"), ("mpeg2video", "libx264"), ("libx264", "mpeg2video")]
)
def test_parts_in_different_codecs_are_called_unsupported(codecs):
    with pytest.raises(Refused, match="different codecs is unsupported"):
        sample_video(part(0, 20, 0, codecs[0]) + part(20, 40, 0, codecs[1]), 1, 8, 512)


@pytest.mark.parametrize("pause", [3, 30])
def test_a_pause_is_not_taken_for_a_join(pause):
    video = sample_video(part(0, 20, pause=pause), 10, 64, 512)
    assert numbers(video) == list(range(20))
    assert video.duration == pytest.approx(2 + pause, abs=0.01)


@pytest.mark.parametrize("codec", OPTIONS)
@pytest.mark.parametrize("stray_bytes", [0, 77])
def test_a_stream_cut_mid_gop_starts_at_its_first_keyframe(codec, stray_bytes):
    data = part(0, 50, 0, codec)
    data = data[position(data, 3) + stray_bytes :]
    first = numbers(sample_video(data, 1, 1, 512))[0]
    assert 10 <= first <= 12
    assert_plays(data, range(first, 50))


def test_a_joined_part_may_start_mid_gop():
    second = part(20, 50)
    assert_plays(part(0, 20, 5) + second[position(second, 3) :], [*range(20), *range(30, 50)])


@pytest.mark.parametrize("codec", OPTIONS)
@pytest.mark.parametrize("frame", [10, 14])
def test_lost_data_is_still_damage(codec, frame):
    data = part(0, 50, 0, codec)
    at = position(data, frame) + TS_PACKET
    with pytest.raises(Refused, match="damaged"):
        sample_video(data[:at] + data[at + TS_PACKET :], 1, 8, 512)


def test_the_time_limit_counts_all_parts_before_decoding(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_SECONDS", 3)
    with pytest.raises(Refused, match="3 seconds"), open_video(part(0, 20) * 2):
        pass


def test_the_size_limit_holds_for_a_later_part(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_FRAME_PIXELS", 64 * 64)
    with pytest.raises(Refused, match="128x128"):
        sample_video(part(0, 20) + part(10, 20, size=(128, 128)), 1, 8, 512)
