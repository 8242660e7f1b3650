"""HDR, wide gamuts and PNG's colour chunks. Expected values come from the standards' own formulas."""

import io
import struct
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from deployments.media.pictures import load_picture
from deployments.media.videos import sample_video
from tests.deployments.media.samples import PIXELS, encode, quadrants, saved, with_chunks, with_property

PQ, HLG, SRGB = 16, 18, 13
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
COLOURS = np.array([[170, 70, 60], [70, 150, 80], [70, 80, 180], [118, 118, 118]])
KINDS = ["mov", "matroska", "mpegts", "AVIF", "HEIF", "PNG", "APNG"]
LINEAR = struct.pack(">I", 100_000)


def light(levels):
    return ((levels / 255 + 0.055) / 1.055) ** 2.4


def signal(nits, transfer):
    if transfer == PQ:
        power = (nits / 10_000) ** (2610 / 16384)
        return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000)[:, None] ** (-0.2 / 1.2)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def shown(values, kind, primaries, transfer):
    """Save four colours, each from 0 to 1, as quadrants of a tagged file, and read them back."""
    pixels = values.reshape(2, 2, 3).repeat(32, 0).repeat(32, 1)
    picture = Image.fromarray((pixels * 255).round().astype(np.uint8))
    deep = (pixels * 65535).round().astype(np.uint16)
    if kind == "HEIF":
        tags = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 9}
        file = io.BytesIO()
        pillow_heif.encode(
            "RGB;16", picture.size, deep.tobytes(), file, quality=95, full_range_flag=1, **tags
        )
        return quadrants(load_picture(file.getvalue()))
    cicp = bytes([primaries, transfer, 0, 1])
    if kind == "PNG":
        return quadrants(load_picture(with_chunks(saved(picture, kind), cICP=cicp)))

    def setup(stream):
        stream.pix_fmt = "yuv420p10le"
        stream.options = {"crf": "4"}
        context = stream.codec_context
        context.colorspace, context.color_primaries, context.color_trc = 9, primaries, transfer

    if kind == "APNG":
        data = with_chunks(
            saved(picture, "PNG", save_all=True, append_images=[picture.rotate(90)]), cICP=cicp
        )
    else:
        codec = {"mov": "libx265", "AVIF": "libsvtav1"}.get(kind, "libx264")
        frames = [deep] * (1 if kind == "AVIF" else 3)
        colour = {"dst_colorspace": "BT2020", "dst_color_range": 1}
        # Under root, SVT-AV1 gives its caller's thread real-time priority, which would starve other tests.
        with ThreadPoolExecutor(1) as thread:
            data = thread.submit(encode, frames, kind.lower(), codec, setup=setup, **colour).result()
    return quadrants(load_picture(data) if kind == "AVIF" else sample_video(data, 1, 1, 512).frames[0])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("transfer", "nits"), [(HLG, [203, 320, 550, 1000]), (PQ, [203, 400, 1000, 10_000])])
def test_hdr_highlights_stay_different_greys(kind, transfer, nits):
    greys = shown(signal(np.outer(nits, [1, 1, 1]), transfer).clip(0, 1), kind, 9, transfer)
    assert np.ptp(greys, axis=1).max() <= 2
    assert greys[0, 0] == pytest.approx(225, abs=2)
    assert np.diff(greys[:, 0]).min() >= 5
    assert greys[3, 0] >= 254


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("transfer", [HLG, PQ])
def test_hdr_midtones_keep_their_colours(kind, transfer):
    values = signal(203 * light(COLOURS) @ TO_BT2020.T, transfer)
    np.testing.assert_allclose(shown(values, kind, 9, transfer), COLOURS, atol=6)


@pytest.mark.parametrize("kind", ["matroska", "AVIF", "HEIF", "PNG"])
@pytest.mark.parametrize(("primaries", "matrix"), [(9, TO_BT2020), (12, TO_P3)])
def test_wide_gamuts_are_converted(kind, primaries, matrix):
    values = 1.055 * (light(COLOURS) @ matrix.T) ** (1 / 2.4) - 0.055
    np.testing.assert_allclose(shown(values, kind, primaries, SRGB), COLOURS, atol=4)


@pytest.mark.parametrize(
    ("chunks", "level"),
    [
        ({"gAMA": LINEAR}, 128),
        ({"gAMA": struct.pack(">I", 55_556)}, 71),  # an old Mac's 1/1.8
        ({"gAMA": struct.pack(">I", 45_455)}, 55),
        ({"gAMA": bytes(4)}, 55),
        ({"gAMA": LINEAR, "cHRM": bytes(32)}, 128),
        ({"gAMA": LINEAR, "cHRM": struct.pack(">I", 30_000) * 8}, 128),
        ({"gAMA": LINEAR, "sRGB": b"\0"}, 55),
        ({"gAMA": LINEAR, "cICP": bytes([1, SRGB, 0, 1])}, 55),
        ({"sRGB": b"\0", "cICP": bytes([1, 8, 0, 1])}, 128),
        ({"cICP": bytes([1, SRGB, 0, 0])}, 45),  # narrow range
    ],
)
@pytest.mark.parametrize("mode", ["RGB", "L", "P", "RGBA", "I;16"])
def test_png_colour_chunks(mode, chunks, level):
    grey = Image.new(mode, (4, 4), 55 * 257) if mode == "I;16" else Image.new("L", (4, 4), 55).convert(mode)
    assert load_picture(with_chunks(saved(grey, "PNG"), **chunks)).getpixel((0, 0)) == (level,) * 3


def test_an_icc_profile_outranks_gamma_but_not_cicp():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = saved(Image.new("RGB", (4, 4), (55, 55, 55)), "PNG", icc_profile=profile)
    assert load_picture(with_chunks(data, gAMA=LINEAR)).getpixel((0, 0)) == (55,) * 3
    assert load_picture(with_chunks(data, cICP=bytes([1, 8, 0, 1]))).getpixel((0, 0)) == (128,) * 3


def test_gamma_leaves_alpha_alone():
    data = with_chunks(saved(Image.new("RGBA", (4, 4), (55, 55, 55, 128)), "PNG"), gAMA=LINEAR)
    assert load_picture(data).getpixel((0, 0)) == (191,) * 3


def test_png_chromaticities_are_applied():
    white, red, green, blue = (31270, 32900), (64000, 33000), (30000, 60000), (15000, 6000)
    for primaries, stored in [(red + green + blue, PIXELS), (blue + green + red, PIXELS[..., ::-1])]:
        chunks = {"gAMA": struct.pack(">I", 45_455), "cHRM": struct.pack(">8I", *white, *primaries)}
        data = with_chunks(saved(Image.fromarray(stored), "PNG"), **chunks)
        np.testing.assert_array_equal(load_picture(data), PIXELS)


def test_a_16_bit_linear_png_keeps_its_shadows_alpha_and_orientation():
    pixels = np.array([[[100, 100, 100, 65535], [0, 0, 0, 0]]], np.uint16)  # 8 bits would make 100 black
    codec = av.CodecContext.create("png", "w")
    codec.width, codec.height, codec.pix_fmt = 2, 1, "rgba64be"
    (packet,) = codec.encode(av.VideoFrame.from_ndarray(pixels, "rgba64be")) + codec.encode(None)
    exif = Image.Exif()
    exif[0x0112] = 6
    picture = load_picture(with_chunks(bytes(packet), gAMA=LINEAR, eXIf=exif.tobytes()[6:]))
    assert np.asarray(picture).tolist() == [[[5, 5, 5]], [[255, 255, 255]]]


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_hdr_with_a_crop_and_a_rotation(kind, mode):
    canvas = Image.new(mode, (128, 64), "black")
    canvas.paste((191, 191, 191, 255)[: len(mode)], (96, 0, 128, 64))
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(canvas, kind, exif=exif.tobytes(), quality=95, speed=10, matrix_coefficients=6)
    at = data.index(b"nclx") + 4
    data = data[:at] + struct.pack(">HH", 9, HLG) + data[at + 4 :]
    picture = load_picture(with_property(data, b"clap", struct.pack(">8I", 64, 1, 48, 1, 32, 1, 0, 1)))
    assert picture.size == (48, 64)
    np.testing.assert_allclose(quadrants(picture)[:, 0], [0, 0, 225, 225], atol=2)
