import io
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from deployments.media import frames as decoding
from deployments.media.costs import video_bytes
from deployments.media.source_video import (
    count_frames_at,
    frames_at,
    is_video,
    last_frames,
    probe_video,
    sound_of,
)
from models.errors import Refused
from tests.deployments.media.samples import (
    FILES,
    INPUTS,
    assert_shows,
    cause,
    encode,
    named,
    saved,
    tone,
    write_clip,
)

NTSC = 30000 / 1001


def greys(count):
    return [np.full((16, 32, 3), 8 * i, np.uint8) for i in range(count)]


def numbers(pictures):
    return [round(picture.getpixel((4, 4))[1] / 8) for picture in pictures]


def animation(kind, durations):
    first, *rest = map(Image.fromarray, greys(len(durations)))
    return saved(first, kind, save_all=True, append_images=rest, duration=durations)


def recording(kind, codec, milliseconds, sounds=(), rate=48000, layout="mono"):
    """Frames at these times, and sounds as (start in seconds, samples)."""
    file = io.BytesIO()
    with av.open(file, "w", kind) as container:
        video = container.add_stream("libx264", 10, width=32, height=16, options={"bf": "0"})
        video.codec_context.time_base = Fraction(1, 1000)
        audio = container.add_stream(codec, rate, layout=layout) if codec else None
        for time, pixels in zip(milliseconds, greys(len(milliseconds)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(video.encode(frame))
        container.mux(video.encode())
        for start, samples in sounds:
            frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
            frame.rate, frame.pts, frame.time_base = rate, round(start * rate), Fraction(1, rate)
            container.mux(audio.encode(frame))
        if audio:
            container.mux(audio.encode())
    return file.getvalue()


def beep(at, seconds, rate=48000, channels=1):
    samples = np.zeros((channels, round(seconds * rate)), np.float32)
    samples[:, round(at * rate) :][:, : rate // 20] = tone(1000, 0.05, rate)[0]
    return samples


def beeps(data):
    """When each one starts, and how long the sound is."""
    pieces = list(sound_of(data))
    assert {(samples.dtype.name, len(samples) <= 2) for samples, _ in pieces} == {("float32", True)}
    sound, rate = np.concatenate([samples[0] for samples, _ in pieces]), pieces[0][1]
    assert np.abs(sound).max() < 0.7
    loud = np.flatnonzero(np.abs(sound) > 0.2) / rate
    return list(loud[np.diff(loud, prepend=-1) > 0.02]), len(sound) / rate


@pytest.mark.parametrize("name", named("video", "decode"))
def test_every_sample_is_read_from_its_path(name):
    info = probe_video(INPUTS / name)
    assert info.size == (FILES[name]["width"], FILES[name]["height"])
    assert video_bytes(INPUTS / name) == video_bytes((INPUTS / name).read_bytes()) > 0
    assert_shows(next(frames_at(INPUTS / name, info.fps, 4096)), FILES[name])
    assert bool(list(sound_of(INPUTS / name))) == bool(info.sound)


@pytest.mark.parametrize("name", named("video", "refuse"))
def test_a_bad_file_is_refused(name):
    for read in (probe_video, lambda path: list(sound_of(path)), lambda path: last_frames(path, 1, 10, 64)):
        with pytest.raises(Refused, match=cause(name)):
            read(INPUTS / name)


def test_a_path_is_judged_by_its_bytes(tmp_path):
    (path := tmp_path / "a.gif").write_bytes(encode(greys(3)))
    assert probe_video(path).frame_count == 3
    for data in (b"", b"not a video", encode(greys(3))[:200], animation("WEBP", [50] * 3)[:-9]):
        path.write_bytes(data)
        with pytest.raises(Refused):
            is_video(path)


@pytest.mark.parametrize("name", ["mp4", "webp"])
def test_a_path_is_not_held_in_memory(tmp_path, name):
    size = len(
        write_clip(tmp_path, name, np.random.default_rng(0).integers(0, 256, (60, 128, 128, 3), "u1"), crf=1)
    )
    tracemalloc.start()
    try:
        assert video_bytes(tmp_path / "clip") and last_frames(tmp_path / "clip", 1, 10, 16)
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("fps", [0.5, 12.5, 16, 24, NTSC, 48])
@pytest.mark.parametrize("name", ["mp4", "webm", "gif", "webp"])
def test_at_its_own_rate_every_frame_comes_once(tmp_path, name, fps):
    data = write_clip(tmp_path, name, greys(29), fps)
    info = probe_video(data)
    assert (info.size, info.frame_count, info.sound) == ((32, 16), 29, None)
    assert info.fps == pytest.approx(fps, rel=0.0011 if name == "gif" else 1e-9)
    assert numbers(frames_at(data, fps, 64)) == numbers(frames_at(data, info.fps, 64)) == list(range(29))
    assert numbers(frames_at(data, fps / 2, 64)) == list(range(0, 29, 2))
    assert numbers(frames_at(data, fps * 2, 64)) == sorted([*range(29)] * 2)


@pytest.mark.parametrize("kind", ["avi", "mpegts", "flv", "matroska"])
def test_other_containers_keep_their_rate(kind):
    data = encode(greys(20), kind, rate=Fraction(30000, 1001))
    assert probe_video(data).fps == NTSC
    assert numbers(frames_at(data, NTSC, 64)) == list(range(20))


def test_another_rate_gives_what_a_player_shows():
    data = encode(greys(24), rate=24)
    for fps in (10, 25):
        assert numbers(frames_at(data, fps, 64)) == [k * 24 // fps for k in range(fps)]


@pytest.mark.parametrize("kind", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_that_pauses(kind):
    data = animation(kind, [100, 100, 300, 100, 200])
    assert (probe_video(data).fps, count_frames_at(data, 10), is_video(data)) == (10, 8, True)
    assert numbers(frames_at(data, 10, 64)) == [0, 1, 2, 2, 2, 3, 4, 4]


def test_a_phone_that_jitters_and_drops_frames_has_its_nominal_rate():
    times = [round(i * 100 / 3) + (0, 2, -1)[i % 3] for i in range(30) if i not in (7, 8, 20, 22)]
    assert probe_video(recording("mp4", None, times)).fps == 30


@pytest.mark.parametrize(("count", "fps"), [(0, 10), (3, 10), (3, 25), (2, 3), (99, 10)])
def test_last_frames_renders_only_those(monkeypatch, count, fps):
    data = encode(greys(12), "mpegts") + encode([np.full((32, 16, 3), 200, np.uint8)] * 4, "mpegts")
    every, rendered, flatten = list(frames_at(data, fps, 24)), [], decoding.flatten
    assert {(picture.mode, picture.size) for picture in every} == {("RGB", (24, 12))}
    monkeypatch.setattr(decoding, "flatten", lambda *args: rendered.append(1) or flatten(*args))
    assert last_frames(data, count, fps, 24) == every[max(0, len(every) - count) :]
    assert len(rendered) <= count


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "AVIF", "HEIF", "BMP"])
def test_a_still_is_not_a_video(kind):
    assert not is_video(saved(Image.new("RGB", (32, 16)), kind))


def test_what_else_is_and_is_not_a_video(tmp_path):
    assert not any(is_video(animation(kind, [100] * 2)) for kind in ("TIFF", "MPO"))
    assert [is_video(write_clip(tmp_path, name, greys(1))) for name in ("webp", "gif", "mp4")] == [0, 0, 1]


@pytest.mark.parametrize("options", [{"lossless": True}, {"minimize_size": True}, {"allow_mixed": True}])
def test_a_webp_of_patches_plays_as_in_libwebp(options):
    pictures = [Image.new("RGBA", (48, 32)) for _ in range(8)]
    for i, picture in enumerate(pictures):
        picture.paste((0, 90, 200, 255), (0, 20, 48, 32))
        picture.paste((250, 30 * i, 0, 255 if i % 3 else 128), (4 * i, 2 * i, 4 * i + 9, 2 * i + 9))
    data = saved(pictures[0], "WEBP", save_all=True, append_images=pictures[1:], duration=100, **options)
    for ours, theirs in zip(
        frames_at(data, 10, 64), ImageSequence.Iterator(Image.open(io.BytesIO(data))), strict=True
    ):
        wanted = Image.alpha_composite(Image.new("RGBA", theirs.size, "white"), theirs).convert("RGB")
        np.testing.assert_allclose(np.asarray(ours, int), wanted, atol=2)


@pytest.mark.parametrize("name", ["mp4", "webm"])
def test_our_own_sound_comes_back_in_step(tmp_path, name):
    data = write_clip(tmp_path, name, greys(10), sound=(beep(0.3, 1, channels=2), 48000))
    assert probe_video(data).sound == (48000, 2)
    assert beeps(data) == ([pytest.approx(0.3, abs=0.0005)], pytest.approx(1, abs=0.001))


@pytest.mark.parametrize(("kind", "codec"), [("mp4", "aac"), ("matroska", "pcm_s16le"), ("mpegts", "mp2")])
@pytest.mark.parametrize(("video_start", "sound_start"), [(0.5, 0.1), (0.1, 0.5)])
def test_sound_that_starts_early_or_late(kind, codec, video_start, sound_start):
    times = [round(1000 * video_start) + 100 * i for i in range(10)]
    data = recording(kind, codec, times, [(sound_start, beep(0.8 - sound_start, 2))])
    assert beeps(data) == (
        [pytest.approx(0.8 - video_start, abs=0.002)],
        pytest.approx(probe_video(data).seconds, abs=0.001),
    )


def test_a_gap_in_surround_sound_is_silence():
    sounds = [(start, beep(0.1, 0.2, channels=6)) for start in (0, 0.6)]
    data = recording("matroska", "pcm_s16le", range(0, 1000, 100), sounds, layout="5.1")
    assert probe_video(data).sound == (48000, 2)
    assert beeps(data)[0] == pytest.approx([0.1, 0.7], abs=0.002)


@pytest.mark.parametrize("second_start", [0, 60])
def test_each_part_of_a_joined_stream_keeps_its_sound(second_start):
    parts = [
        recording("mpegts", "mp2", [1000 * start + 100 * i for i in range(10)], [(start, beep(0.2, length))])
        for start, length in ((0, 0.6), (second_start, 1))
    ]
    first = probe_video(b"".join(parts)).seconds / 2
    assert beeps(b"".join(parts))[0] == pytest.approx([0.2, first + 0.2], abs=0.002)
