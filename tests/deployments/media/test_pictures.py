import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from deployments.media.pictures import FORMATS, load_picture
from models.errors import Refused
from tests.deployments.media.samples import (
    FILES,
    REFERENCE,
    assert_shows,
    cause,
    named,
    read,
    saved,
    with_property,
)

PICTURE = Image.open(io.BytesIO(read("reference.png"))).convert("RGB")


@pytest.mark.parametrize("name", named("image", "decode"))
def test_samples_decode(name):
    assert_shows(load_picture(read(name)), FILES[name])


@pytest.mark.parametrize("name", named("image", "refuse"))
def test_samples_are_refused(name):
    with pytest.raises(Refused, match=cause(name)):
        load_picture(read(name))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied_once(kind, orientation):
    pixels = np.asarray(PICTURE)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation >= 5:
        pixels = pixels.transpose(1, 0, 2)
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_shows(load_picture(saved(Image.fromarray(pixels), kind, exif=exif.tobytes())), REFERENCE)


def test_a_tiled_heic_is_assembled():
    assert_shows(load_picture(saved(PICTURE, "HEIF", tile_size=64)), REFERENCE)


@pytest.mark.parametrize("kind", FORMATS)
def test_half_a_file_is_refused(kind):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8)
    data = saved(Image.fromarray(noise), kind)
    with pytest.raises(Refused, match="truncated"):
        load_picture(data[: len(data) // 2])


@pytest.mark.parametrize(
    ("picture", "kind", "options", "level"),
    [
        (Image.new("LA", (4, 4), (0, 128)), "PNG", {}, 127),
        (Image.new("L", (4, 4), 7), "PNG", {"transparency": 7}, 255),
        (Image.new("RGB", (4, 4), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, 255),
        (Image.new("P", (4, 4), 0), "GIF", {"transparency": 0}, 255),
        (Image.new("RGBA", (4, 4)), "WEBP", {}, 255),
        (Image.new("I;16", (4, 4), 257), "PNG", {"transparency": 257}, 255),
        (Image.new("I;16", (4, 4), 257), "PNG", {}, 1),
        (Image.new("I;16B", (4, 4), 100 * 257), "TIFF", {}, 100),
        (Image.new("I;16", (4, 4), 100 * 257), "PPM", {}, 100),
        (Image.new("F", (4, 4), 0.2), "TIFF", {}, 51),
        (Image.new("1", (4, 4), 1), "PNG", {}, 255),
    ],
)
def test_depth_and_transparency(picture, kind, options, level):
    assert load_picture(saved(picture, kind, **options)).getpixel((0, 0)) == (level,) * 3


def test_a_colour_profile_is_applied_and_a_broken_one_passed_over():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    stored = Image.fromarray(np.asarray(PICTURE)[..., ::-1])
    assert_shows(load_picture(saved(stored, "PNG", icc_profile=swapped)), REFERENCE)
    assert_shows(load_picture(saved(PICTURE, "PNG", icc_profile=b"nonsense")), REFERENCE)


@pytest.mark.parametrize("side", [8001, 100_000])
def test_the_pixel_limit_is_checked_from_the_header(side):
    data = saved(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(Refused, match="64,000,000 pixels"):
        load_picture(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize("data", [b"", b"<svg/>", b"%!PS-Adobe-3.0", read("reference.mp4")], ids=range(4))
def test_other_files_are_refused(data):
    with pytest.raises(Refused, match="not an image"):
        load_picture(data)


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_crop_is_applied_before_the_rotation(kind, orientation):
    canvas = Image.new("RGB", (256, 192))
    canvas.paste(PICTURE, (80, 16))
    exif = PICTURE.copy().getexif()
    exif[0x0112] = orientation
    clap = struct.pack(">IIIIiIiI", 160, 1, 192, 2, 32, 1, -64, 2)
    data = with_property(saved(canvas, kind, exif=exif.tobytes(), quality=95, speed=10), b"clap", clap)
    wanted = load_picture(saved(PICTURE, "PNG", exif=exif))
    picture = load_picture(data)
    assert picture.size == wanted.size
    assert np.abs(np.asarray(picture, int) - wanted).mean() < 3


@pytest.mark.parametrize("numbers", [(200, 1, 96, 1, 0, 1, 0, 1), (80, 0, 48, 1, 0, 1, 0, 1)])
def test_an_invalid_crop_is_ignored(numbers):
    data = with_property(saved(PICTURE, "AVIF"), b"clap", struct.pack(">8I", *numbers))
    assert_shows(load_picture(data), REFERENCE)
