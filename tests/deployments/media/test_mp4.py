from fractions import Fraction

import numpy as np
import pytest

from deployments.media.mp4 import Mp4Writer
from tests.media import frames_of, open_mp4, track_seconds
from training.clips import draw, random_scene

COLOURS = np.array([[220, 30, 30], [30, 180, 60], [30, 60, 220], [0, 0, 0], [255, 255, 255]], np.uint8)


def write(path, fps=10.0, size=(32, 16), sound=None, rate=48000, repeats=1):
    writer = Mp4Writer(path, size, fps)
    if sound is not None:
        writer.add_audio(sound, rate, len(COLOURS) * repeats)
    for _ in range(repeats):
        writer.add_frames(np.broadcast_to(COLOURS[:, None, None], (len(COLOURS), 16, 32, 3)).copy())
    writer.finish()
    return path.read_bytes()


def test_it_plays_everywhere_and_colours_survive(tmp_path):
    data = write(tmp_path / "a.mp4")
    assert data.index(b"moov") < data.index(b"mdat")
    with open_mp4(data) as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
        luma = [int(frame.to_ndarray()[8, 16]) for frame in file.decode(video=0)]
    assert luma == pytest.approx(16 + COLOURS @ [0.2126, 0.7152, 0.0722] * 219 / 255, abs=1.5)
    assert np.abs(frames_of(data)[:, 8, 16].astype(int) - COLOURS).max() <= 4


@pytest.mark.parametrize(
    "rate", [Fraction(25, 2), Fraction(2997, 100), Fraction(30000, 1001), Fraction(1, 2)]
)
def test_the_rate_is_rational(tmp_path, rate):
    data = write(tmp_path / "a.mp4", float(rate))
    with open_mp4(data) as file:
        assert file.streams.video[0].average_rate == rate
    assert track_seconds(data)["video"] == pytest.approx(5 / rate)


@pytest.mark.parametrize(("rate", "channels", "seconds"), [(44100, 2, 2.3), (24000, 1, 1.7), (1600, 2, 2)])
def test_sound_keeps_its_pitch_and_lasts_as_long_as_the_frames(tmp_path, rate, channels, seconds):
    tone = np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate).astype(np.float32) / 2
    data = write(tmp_path / "a.mp4", 12.5, sound=np.stack([tone] * channels), rate=rate, repeats=5)
    assert track_seconds(data) == pytest.approx({"video": 2, "audio": 2}, abs=0.002)
    with open_mp4(data) as file:
        stored = file.streams.audio[0].rate
        heard = np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], axis=1)
    assert (len(heard), stored) == (channels, max(rate, 7350))
    assert np.abs(np.fft.rfft(heard[0, :stored])).argmax() == 440


def test_the_same_frames_give_the_same_bytes_whatever_was_in_memory(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(6):
        clip, files = draw(random_scene(rng)) + rng.integers(0, 9, (17, 64, 64, 3), np.uint8), set()
        for _ in range(8):
            litter = [rng.integers(0, 256, size, np.uint8) for size in rng.integers(50, 60_000, 150)]
            del litter
            writer = Mp4Writer(tmp_path / "a.mp4", (64, 64), 8)
            writer.add_frames(clip)
            writer.finish()
            files.add((tmp_path / "a.mp4").read_bytes())
        assert len(files) == 1
