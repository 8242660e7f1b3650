import io
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from deployments.media.clip_files import open_clip
from deployments.media.clip_formats import MEDIA_TYPES, ClipFormat
from deployments.media.mp4 import Mp4Writer
from deployments.media.provenance import Provenance
from models.errors import Refused
from tests.deployments.media.samples import INPUTS, played, tone, write_clip
from tests.media import frames_of, track_seconds

COLOURS = np.array([[220, 30, 30], [30, 180, 60], [30, 60, 220], [0, 0, 0], [0, 0, 0], [255] * 3], np.uint8)
FLAT = np.broadcast_to(COLOURS[:, None, None], (6, 16, 32, 3))
NOISE = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 1), np.uint8).repeat(3, axis=3)


def heard(data):
    with av.open(io.BytesIO(data)) as file:
        sound = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], axis=1)
        return sound, file.streams.audio[0].rate


def pitch(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


@pytest.mark.parametrize("fps", [0.1, 16, 30000 / 1001, 50])
@pytest.mark.parametrize("name", MEDIA_TYPES)
def test_frames_colours_and_length_survive(tmp_path, name, fps):
    frames, seconds = played(write_clip(tmp_path, name, FLAT, fps, size=(48, 20)), name)
    assert frames.shape == (6, 20, 48, 3)
    assert np.abs(frames[:, 10, 24].astype(int) - COLOURS).max() <= (0 if name == "gif" else 4)
    assert seconds == pytest.approx(6 / fps, abs=0.0051 if name == "gif" else 0.0011)  # one rounding


@pytest.mark.parametrize("name", ["webm", "gif", "webp"])
def test_one_frame_of_an_odd_size(tmp_path, name):
    assert played(write_clip(tmp_path, name, FLAT[:1], size=(33, 3)), name)[0].shape == (1, 3, 33, 3)


@pytest.mark.parametrize("name", ["gif", "webp"])
def test_animations_loop(tmp_path, name):
    assert Image.open(io.BytesIO(write_clip(tmp_path, name, FLAT))).info["loop"] == 0


def test_webm_is_vp9_and_opus(tmp_path):
    with av.open(io.BytesIO(write_clip(tmp_path, "webm", FLAT, sound=tone(440, 1, 16000)))) as file:
        assert [stream.codec_context.codec.canonical_name for stream in file.streams] == ["vp9", "opus"]
        assert file.streams.video[0].codec_context.colorspace == 1


def test_a_gif_keeps_a_small_thing_on_a_rich_background(tmp_path):
    y, x = np.mgrid[:96, :128]
    frame = np.dstack([x, 100 + y, 255 - x - y // 2]).astype(np.uint8)
    frame[40:43, 40:43] = 255, 20, 0
    gif = Image.open(io.BytesIO(write_clip(tmp_path, "gif", frame[None])))
    error = np.abs(np.asarray(next(ImageSequence.Iterator(gif)).convert("RGB"), int) - frame)
    assert error.mean() < 3
    assert error[41, 41].max() < 8


@pytest.mark.parametrize("name", ["mp4", "webm", "webp"])
def test_a_lower_crf_is_better_and_larger(tmp_path, name):
    files = [write_clip(tmp_path, name, NOISE, crf=crf) for crf in (0, None, 50)]
    errors = [np.abs(played(data, name)[0].astype(int) - NOISE).mean() for data in files]
    assert errors[0] < errors[1] < errors[2]
    assert len(files[0]) > len(files[1]) > len(files[2])


@pytest.mark.parametrize("name", MEDIA_TYPES)
def test_the_same_input_gives_the_same_bytes(tmp_path, name):
    sound = tone(440, 0.6, 24000) if ClipFormat(name).has_sound else None
    assert len({write_clip(tmp_path, name, NOISE, sound=sound) for _ in range(3)}) == 1


@pytest.mark.parametrize(("rate", "channels", "seconds"), [(44100, 2, 2.3), (24000, 1, 0.7), (1600, 2, 2)])
def test_a_default_mp4_plays_the_same_as_that_of_the_plain_writer(tmp_path, rate, channels, seconds):
    sound, frames = tone(440, seconds, rate, channels), np.tile(NOISE, (4, 1, 1, 1))
    writer = Mp4Writer(tmp_path / "plain.mp4", (48, 40), 12.5)
    writer.add_audio(sound[0], rate, len(frames))
    writer.add_frames(frames)
    writer.finish()
    plain, data = writer.path.read_bytes(), write_clip(tmp_path, "mp4", frames, 12.5, (48, 40), sound=sound)
    np.testing.assert_array_equal(frames_of(data), frames_of(plain))
    np.testing.assert_array_equal(heard(data)[0], heard(plain)[0])
    assert track_seconds(data) == track_seconds(plain)
    assert data.index(b"moov") < data.index(b"mdat")


@pytest.mark.parametrize("name", ["mp4", "webm"])
def test_sounds_of_any_rate_and_channels_follow_each_other(tmp_path, name):
    clip = open_clip(tmp_path / "clip", ClipFormat(name), (32, 16), 6, Provenance("m"), (44100, 2))
    for part in np.array_split(tone(440, 0.5, 16000)[0], 37, axis=1):
        clip.add_sound(part, 16000)
    clip.add_frames(FLAT)
    clip.pad_sound(6)
    clip.pad_sound(2)
    clip.add_sound(*tone(880, 0.5, 48000, 6))
    clip.add_frames(FLAT)
    clip.add_sound(*tone(220, 3, 44100, 2))
    clip.finish()
    sound, rate = heard(clip.path.read_bytes())
    assert sound.shape == (2, pytest.approx(2 * rate, abs=1024 if name == "mp4" else 1))
    first, gap, second, third = (
        sound[1, int(t * rate) :][: int(0.4 * rate)] for t in (0.05, 0.55, 1.05, 1.55)
    )
    assert [pitch(part, rate) for part in (first, second, third)] == pytest.approx([440, 880, 220], abs=3)
    assert [np.abs(part).max() for part in (first, gap, second)] == pytest.approx([0.5, 0, 0.5], abs=0.06)
    assert np.abs(np.diff(first)).max() < 0.05  # no clicks where the calls meet
    assert np.flatnonzero(np.abs(sound[1, int(0.6 * rate) :]) > 0.2)[0] / rate == pytest.approx(
        0.4, abs=0.002
    )


@pytest.mark.parametrize("name", ["mp4", "webm"])
def test_sound_that_comes_last_is_still_interleaved(tmp_path, name):
    clip = open_clip(tmp_path / "clip", ClipFormat(name), (32, 16), 0.4, Provenance("m"), (8000, 1))
    clip.add_frames(FLAT)
    clip.add_sound(*tone(440, 1, 8000))
    clip.finish()
    with av.open(clip.path) as file:
        places = sorted((p.pos, float(p.pts * p.time_base)) for p in file.demux() if p.size)
    times = np.array([time for _, time in places])
    assert (np.maximum.accumulate(times) - times).max() < 11  # H.264 stores frames a few places early


def test_memory_does_not_grow_with_length(tmp_path):
    script = """
import pathlib, sys, numpy as np
from deployments.media.clip_files import open_clip, ClipFormat, Provenance
frames = np.zeros((10, 240, 320, 3), np.uint8)
for name in ("mp4", "webm", "gif", "webp"):
    sound = (48000, 2) if ClipFormat(name).has_sound else None
    path = pathlib.Path(sys.argv[1], name)
    clip = open_clip(path, ClipFormat(name), (320, 240), 50, Provenance("m"), sound)
    for count in (3, 9):
        for _ in range(count):
            clip.add_frames(frames)
            if sound:
                clip.add_sound(np.ones((2, 400_000), np.float32), 48000)
        print(pathlib.Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])
    clip.finish()
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=INPUTS.parents[2])
    kb = np.array(output.split(), int).reshape(4, 2)
    assert (kb[:, 1] - kb[:, 0]).max() < 6000  # the later frames are 20 MB, and their sound is 29 MB


@pytest.mark.parametrize("name", MEDIA_TYPES)
def test_an_abandoned_clip_leaves_only_its_file(tmp_path, name):
    clip = open_clip(tmp_path / "clip", ClipFormat(name), (32, 16), 10, Provenance("m"))
    clip.add_frames(FLAT)
    with pytest.raises(ValueError, match="without sound"):
        clip.add_sound(*tone(440, 1, 8000))
    clip.path.unlink()
    clip.close()
    clip.close()
    assert (clip.frames, list(tmp_path.iterdir())) == (6, [])


def test_sound_is_never_dropped(tmp_path):
    with pytest.raises(ValueError, match="cannot hold sound"):
        open_clip(tmp_path / "clip", ClipFormat("gif"), (32, 16), 10, Provenance("m"), (8000, 1))


@pytest.mark.parametrize(
    ("clip_format", "size", "fps", "frames", "param", "message"),
    [
        (ClipFormat(), (64, 33), 10, 5, "output_height", "must be even for H.264: 32 or 34, not 33"),
        (ClipFormat("mp4", 52), (64, 64), 10, 5, "crf", "to 51"),
        (ClipFormat("webm", 64), (64, 64), 10, 5, "crf", "to 63"),
        (ClipFormat("webp", -1), (64, 64), 10, 5, "crf", "to 100"),
        (ClipFormat("gif", 20), (64, 64), 10, 5, "crf", "no quality setting"),
        (ClipFormat("gif"), (64, 64), 60, 5, "fps", "at most 50"),
        (ClipFormat("gif"), (64, 64), 0.001, 5, "fps", "at least"),
        (ClipFormat("webp"), (64, 64), 100, 5, "fps", "at most 90"),
        (ClipFormat("webp"), (16384, 64), 10, 5, "output_width", "16382"),
        (ClipFormat("webp"), (4000, 4000), 10, 126, "output_format", "at most 125 frames"),
        (ClipFormat("webm"), (64, 64), 10, 216_001, "num_frames", "216,000"),
        (ClipFormat("avi"), (64, 64), 10, 5, "output_format", "mp4, webm, gif, webp"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(clip_format, size, fps, frames, param, message):
    with pytest.raises(Refused, match=message) as refusal:
        clip_format.check(size, fps, frames)
    assert refusal.value.param == param


def test_warnings():
    assert ClipFormat("gif").check((33, 33), float(Fraction(25, 2)), 5) == []
    assert "60 or 70 ms" in ClipFormat("gif").check((64, 64), 16, 5)[0]
    assert "lossless" in ClipFormat("mp4", 0).check((64, 64), 16, 5)[0]
