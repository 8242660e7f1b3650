import subprocess
import sys
import threading
from fractions import Fraction

import numpy as np
import pytest

from deployments.media import timeline
from deployments.media.videos import sample_video
from models.errors import Refused, Stopped
from tests.deployments.media.samples import (
    EXPECTED,
    FILES,
    INPUTS,
    PIXELS,
    REFERENCE,
    assert_shows,
    cause,
    encode,
    named,
    quadrants,
    ramp,
    read,
)

CASES = {name: FILES[name] for name in named("video", "decode")}
CASES["animated.gif"] = FILES["animated.gif"] | FILES["animated.gif"]["as_video"]
CONTAINERS = [
    ("mp4", "libx264", {}),
    ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
    ("matroska", "libx264", {}),
    ("webm", "libvpx-vp9", {}),
    ("avi", "mpeg4", {}),
    ("avi", "libx264", {}),
    ("flv", "libx264", {}),
    ("mpegts", "libx264", {}),
]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("fps", [1, 2.5, 60])
def test_samples_show_the_right_picture_at_each_time(name, fps):
    case, video = CASES[name], sample_video(read(name), fps, 64, 512)
    assert_shows(video.frames[0], case)
    assert video.duration == pytest.approx(case["duration_s"], abs=EXPECTED["time_tolerance_s"])
    seen = set()
    for time, frame in zip(video.times, video.frames, strict=True):
        (span,) = [s for s in case["top_left_over_time"] if s["from_s"] <= time + 1e-3 < s["to_s"]]
        np.testing.assert_allclose(quadrants(frame)[0], span["rgb"], atol=EXPECTED["colour_tolerance"])
        seen.add(span["colour"])
    assert len(seen) == len(case["top_left_over_time"])
    if fps == 60:
        assert len(video.frames) == case["frames"]


@pytest.mark.parametrize("name", named("video", "refuse"))
def test_samples_are_refused(name):
    with pytest.raises(Refused, match=cause(name)):
        sample_video(read(name), 1, 8, 512)


@pytest.mark.parametrize(("kind", "codec", "options"), CONTAINERS)
def test_containers_give_the_same_times(kind, codec, options):
    video = sample_video(encode(ramp(40), kind, codec, options), 1, 8, 512)
    assert video.times == pytest.approx([0, 1, 2, 3], abs=0.02)
    assert video.duration == pytest.approx(4, abs=0.02)
    assert [frame.getpixel((32, 48))[0] for frame in video.frames] == pytest.approx([0, 50, 100, 150], abs=4)


@pytest.mark.parametrize(("kind", "codec", "options"), CONTAINERS[:-1])  # MPEG-TS promises no length
def test_a_cut_file_is_refused(kind, codec, options):
    data = encode(ramp(40), kind, codec, options)
    with pytest.raises(Refused, match="truncated"):
        sample_video(data[: len(data) * 2 // 3], 1, 8, 512)


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_the_display_matrix_is_applied(turns, mirrored):
    stored = np.rot90(PIXELS[:, ::-1] if mirrored else PIXELS, -turns)
    data = encode([stored], setup=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored))
    assert_shows(sample_video(data, 1, 8, 512).frames[0], REFERENCE)


def test_full_range_is_not_stretched():
    def setup(stream):
        stream.codec_context.color_range = 2

    data = encode([PIXELS], "webm", "libvpx-vp9", setup=setup, dst_color_range=2)
    assert_shows(sample_video(data, 1, 8, 512).frames[0], REFERENCE)


def test_frames_are_bounded_in_number_and_size():
    video = sample_video(read("reference.mp4"), 10, 2, 80)
    assert video.times == [0, 2]
    assert [frame.size for frame in video.frames] == [(80, 48)] * 2


def test_memory_does_not_grow_with_length(tmp_path):
    def setup(stream):
        stream.options = {"preset": "ultrafast"}

    (tmp_path / "long.mp4").write_bytes(encode([np.zeros((480, 640, 3), np.uint8)] * 600, setup=setup))
    script = (
        "import pathlib, sys\n"
        "from deployments.media.videos import sample_video\n"
        "for path in sys.argv[1:]:\n"
        "    sample_video(pathlib.Path(path).read_bytes(), 1, 4, 512)\n"
        "    print(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    )
    command = [sys.executable, "-c", script, INPUTS / "reference.mp4", tmp_path / "long.mp4"]
    short_kb, long_kb = map(int, subprocess.check_output(command, cwd=INPUTS.parents[2]).split())
    assert long_kb - short_kb < 50_000  # all the frames would take 270 MB


def test_a_video_over_an_hour_is_refused():
    with pytest.raises(Refused, match="3600 seconds"):
        sample_video(encode(ramp(40), rate=Fraction(1, 100)), 1, 8, 512)


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_FRAME_PIXELS", 10_000, "160x96; the limit is 10,000 pixels"),
        ("MAX_FRAMES", 39, "39 frames"),
        ("MAX_TOTAL_PIXELS", 160 * 96 * 39, "the limit is 39 frames"),
    ],
)
def test_the_other_limits(monkeypatch, limit, value, message):
    monkeypatch.setattr(timeline, limit, value)
    with pytest.raises(Refused, match=message):
        sample_video(read("reference.mp4"), 1, 8, 512)


def test_other_files_and_playlists_are_refused():
    for data in (
        b"",
        b"hello",
        read("reference.png"),
        f"ffconcat version 1.0\nfile {INPUTS}/one_frame.mp4".encode(),
    ):
        with pytest.raises(Refused, match="not a video"):
            sample_video(data, 1, 8, 512)


def test_decoding_stops_when_asked():
    stop = threading.Event()
    stop.set()
    with pytest.raises(Stopped):
        sample_video(read("reference.mp4"), 1, 8, 512, stop)
