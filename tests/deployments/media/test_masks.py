import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from deployments.media.masks import load_mask, mask_frames_at
from models.errors import Refused
from tests.deployments.media.samples import encode, saved, with_chunks

WANTED = np.zeros((16, 32), np.uint8)
WANTED[:8, :8] = 255
MASK = Image.fromarray(WANTED)
WHITE = np.full_like(WANTED, 255)
CUT_OUT = np.dstack([WHITE, WHITE, WHITE, 255 - WANTED])


def png(depth, colour_type, row, **chunks):
    """Two pixels, in forms that Pillow does not write."""
    file = with_chunks(bytes(33), IHDR=struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0), **chunks)
    return (
        b"\x89PNG\r\n\x1a\n"
        + file[33:]
        + with_chunks(bytes(33), IDAT=zlib.compress(b"\0" + row), IEND=b"")[33:]
    )


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA", "LA"])
def test_without_transparency_white_is_repainted(mode):
    mask = load_mask(saved(MASK.convert(mode), "PNG"))
    assert mask.mode == "L"
    np.testing.assert_array_equal(mask, WANTED)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "GIF"])
def test_transparent_is_repainted(kind):
    np.testing.assert_array_equal(load_mask(saved(Image.fromarray(CUT_OUT), kind)), WANTED)


@pytest.mark.parametrize(
    ("data", "wanted"),
    [
        (png(16, 0, b"\x80\x80\xff\xff"), [128, 255]),
        (png(16, 4, b"\0\0\x40\x40\0\0\xff\xff"), [191, 0]),
        (png(8, 3, b"\0\1", PLTE=bytes(6), tRNS=b"\x40"), [191, 0]),
        (png(1, 0, b"\x40", tRNS=b"\0\0"), [255, 0]),
        (png(1, 0, b"\x40", tRNS=b"\0\1"), [0, 255]),
        (png(2, 0, b"\x70", tRNS=b"\0\1"), [255, 0]),
        (png(4, 0, b"\x3f", tRNS=b"\0\3"), [255, 0]),
        (png(8, 2, b"\1\2\3\1\2\4", tRNS=b"\0\1\0\2\0\3"), [255, 0]),
        (png(16, 0, b"\x12\x34\x12\x35", tRNS=b"\x12\x34"), [255, 0]),
        (png(16, 2, b"\x12\x34" * 5 + b"\x12\x35", tRNS=b"\x12\x34" * 3), [255, 0]),
        (png(8, 0, b"\0\xff", tRNS=b"\0\7"), [0, 255]),
    ],
    ids=range(11),
)
def test_every_depth_and_colour_key(data, wanted):
    assert np.asarray(load_mask(data)).tolist() == [wanted]


@pytest.mark.parametrize(
    ("picture", "options"), [(MASK, {}), (MASK, {"transparency": 255}), (Image.fromarray(CUT_OUT), {})]
)
def test_a_mask_is_turned_like_its_picture(picture, options):
    exif = Image.Exif()
    exif[274] = 6
    np.testing.assert_array_equal(
        load_mask(saved(picture, "PNG", exif=exif, **options)), np.rot90(WANTED, -1)
    )


def test_a_damaged_mask_is_refused():
    with pytest.raises(Refused, match="truncated or damaged"):
        load_mask(saved(MASK, "PNG")[:50])


def video(kind, frames):
    if kind == "mov":
        return encode(frames, kind, "qtrle", setup=lambda stream: setattr(stream, "pix_fmt", "argb"))
    first, *rest = map(Image.fromarray, frames)
    return saved(first, kind, save_all=True, append_images=rest, duration=100, lossless=True)


@pytest.mark.parametrize("kind", ["mov", "WEBP", "PNG"])
def test_one_rule_holds_for_a_whole_video(kind):
    opaque = [np.dstack([WHITE] * 4), np.asarray(MASK.convert("RGBA"))]
    np.testing.assert_array_equal(list(mask_frames_at(video(kind, opaque), 10, 64)), [WHITE, WANTED])
    cut_out = video(kind, [opaque[0], CUT_OUT])
    np.testing.assert_array_equal(list(mask_frames_at(cut_out, 10, 64)), [0 * WHITE, WANTED])


def test_an_ordinary_video_is_a_mask_by_its_white():
    masks = list(mask_frames_at(encode([np.asarray(MASK.convert("RGB"))] * 4), 5, 16))
    assert [(mask.mode, mask.size) for mask in masks] == [("L", (16, 8))] * 2
    np.testing.assert_array_equal(np.asarray(masks[1]) > 127, WANTED[::2, ::2] > 0)
