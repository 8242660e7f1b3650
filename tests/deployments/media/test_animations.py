"""Animated pictures as video, and alpha in every kind of video."""

import struct

import numpy as np
import pytest
from PIL import Image

from deployments.media import timeline
from deployments.media.videos import open_video, sample_video
from models.errors import Refused
from tests.deployments.media.samples import (
    PIXELS,
    REFERENCE,
    assert_shows,
    encode,
    quadrants,
    saved,
    with_chunks,
)

ALPHA = np.array([[255, 128], [0, 255]], np.uint8).repeat(48, 0).repeat(80, 1)
RGBA = np.dstack([PIXELS, ALPHA])
ON_WHITE = [[220, 30, 30], [142, 217, 157], [255, 255, 255], [240, 220, 40]]
GREYS = [Image.new("RGB", (64, 48), (level,) * 3) for level in (0, 60, 120, 180)]


def animation(frames, kind, **options):
    return saved(frames[0], kind, save_all=True, append_images=frames[1:], speed=10, **options)


@pytest.mark.parametrize("kind", ["WEBP", "AVIF", "PNG", "GIF"])
def test_each_frame_lasts_its_own_time(kind):
    data = animation(GREYS, kind, duration=[100, 1400, 200, 300])
    video = sample_video(data, 30, 64, 32)
    assert video.times == pytest.approx([0, 0.1, 1.5, 1.7])
    assert video.duration == pytest.approx(2)
    assert [frame.size for frame in video.frames] == [(32, 24)] * 4
    assert [frame.getpixel((9, 9))[0] for frame in video.frames] == pytest.approx([0, 60, 120, 180], abs=3)
    assert sample_video(data, 1, 2, 32).times == pytest.approx([0, 0.1])


def test_webp_frames_without_a_duration_play_as_in_a_browser():
    assert sample_video(animation(GREYS, "WEBP", duration=0), 1, 8, 64).duration == pytest.approx(0.4)


def test_an_animation_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    video = sample_video(animation(GREYS, "WEBP", duration=100, exif=exif.tobytes()), 1, 8, 64)
    assert [frame.size for frame in video.frames] == [(48, 64)] * 4


def test_an_apng_has_its_gamma_applied():
    data = with_chunks(animation(GREYS, "PNG", duration=100), gAMA=struct.pack(">I", 100_000))
    assert sample_video(data, 1, 8, 64).frames[1].getpixel((9, 9)) == pytest.approx((133,) * 3, abs=1)


@pytest.mark.parametrize("kind", ["WEBP", "AVIF", "PNG"])
def test_a_cut_animation_is_refused(kind):
    noise = np.random.default_rng(0).integers(0, 256, (4, 48, 64, 3), dtype=np.uint8)
    data = animation([Image.fromarray(frame) for frame in noise], kind, duration=100)
    with pytest.raises(Refused, match="truncated"):
        sample_video(data[: len(data) * 2 // 3], 1, 8, 64)


@pytest.mark.parametrize("kind", ["WEBP", "AVIF"])
@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_FRAME_PIXELS", 3000, "64x48; the limit is 3,000 pixels"),
        ("MAX_FRAMES", 3, "3 frames"),
        ("MAX_TOTAL_PIXELS", 64 * 48 * 3, "the limit is 3 frames"),
        ("MAX_SECONDS", 3, "3 seconds"),
    ],
)
def test_limits_are_checked_before_decoding(monkeypatch, kind, limit, value, message):
    data = animation(GREYS, kind, duration=1000)
    monkeypatch.setattr(timeline, limit, value)
    with pytest.raises(Refused, match=message), open_video(data):
        pass


@pytest.mark.parametrize(
    ("kind", "codec", "pixel_format"),
    [
        ("webm", "libvpx-vp9", "yuva420p"),
        ("webm", "libvpx", "yuva420p"),
        ("matroska", "ffv1", "yuva444p"),
        ("mov", "prores_ks", "yuva444p10le"),
        ("mov", "png", "rgba"),
        ("mov", "qtrle", "argb"),
    ],
)
def test_video_alpha_goes_on_white(kind, codec, pixel_format):
    def setup(stream):
        stream.pix_fmt = pixel_format
        stream.options = {"auto-alt-ref": "0"} if "vpx" in codec else {}
        stream.set_display_rotation(180)

    video = sample_video(encode([RGBA[::-1, ::-1]] * 3, kind, codec, setup=setup), 1, 8, 512)
    np.testing.assert_allclose([quadrants(frame) for frame in video.frames], [ON_WHITE] * 3, atol=6)


@pytest.mark.parametrize("kind", ["WEBP", "AVIF", "PNG", "GIF"])
def test_animation_alpha_goes_on_white(kind):
    frames = [Image.fromarray(RGBA), Image.fromarray(RGBA[::-1])]
    options = {"disposal": 2} if kind == "GIF" else {"quality": 95}
    first, second = map(
        quadrants, sample_video(animation(frames, kind, duration=100, **options), 1, 8, 512).frames
    )
    checked = [0, 2, 3] if kind == "GIF" else [0, 1, 2, 3]  # GIF has no partial transparency
    np.testing.assert_allclose(first[checked], np.array(ON_WHITE)[checked], atol=6)
    np.testing.assert_allclose(second[[2, 3, 0, 1]][checked], np.array(ON_WHITE)[checked], atol=6)


def test_alpha_and_hdr_together():
    def setup(stream):
        stream.pix_fmt = "yuva420p"
        stream.codec_context.color_primaries, stream.codec_context.color_trc = 9, 18

    reference_white = np.dstack([np.full_like(PIXELS, 191), ALPHA])
    frame = sample_video(encode([reference_white], "webm", "libvpx-vp9", setup=setup), 1, 8, 512).frames[0]
    np.testing.assert_allclose(quadrants(frame)[:, 0], [225, 240, 255, 225], atol=2)


def test_a_tiled_heic_is_a_video_of_one_whole_frame():
    (frame,) = sample_video(saved(Image.fromarray(PIXELS), "HEIF", tile_size=64), 1, 8, 512).frames
    assert_shows(frame, REFERENCE)


def test_an_apng_whose_first_frame_is_not_marked_as_a_keyframe():
    frames = [Image.fromarray(np.roll(PIXELS, 7 * k, (0, 1)) // (k + 1)) for k in range(3)]
    data = animation(frames, "PNG", duration=100, blend=[1, 1, 0])  # over the canvas, then replacing it
    assert_shows(sample_video(data, 1, 8, 512).frames[0], REFERENCE)
