"""A valid file in a form that is not decoded is called unsupported, by name, and never damaged."""

import struct

import numpy as np
import pytest
from PIL import Image

from deployments.media.pictures import load_picture
from deployments.media.videos import sample_video
from models.errors import Refused
from tests.deployments.media.samples import PIXELS, encode, read, saved

PICTURE = Image.fromarray(PIXELS)


def as_video(data):
    return sample_video(data, 1, 4, 64)


def assert_unsupported(load, data, name):
    with pytest.raises(Refused, match=f"{name}.*unsupported") as refusal:
        load(data)
    assert "truncated" not in str(refusal.value)
    assert "damaged" not in str(refusal.value)


def pixel_format(name):
    return lambda stream: setattr(stream, "pix_fmt", name)


def tiff_with(picture, replacements):
    """A TIFF whose short tags have other values."""
    data = saved(picture, "TIFF")
    for tag, value in replacements.items():
        at = data.index(struct.pack("<HHI", tag, 3, 1)) + 8
        data = data[:at] + struct.pack("<H", value) + data[at + 2 :]
    return data


@pytest.mark.parametrize("kind", ["ICO", "ICNS", "TGA", "PCX", "QOI", "SGI", "DDS", "EPS", "PDF"])
def test_picture_formats(kind):
    assert_unsupported(load_picture, saved(PICTURE.resize((32, 32)), kind), kind)


@pytest.mark.parametrize(
    ("start", "name"),
    [
        (b"\xff\x0a\xfa\x7f", "JPEG XL"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL"),
        (b'<?xml version="1.0"?>\n<!-- drawn -->\n<svg xmlns="http://www.w3.org/2000/svg"/>', "SVG"),
        (b"8BPS\0\x01", "PSD"),
        (b"v/1\x01\x02\0\0\0", "OpenEXR"),
        (b"\0\0\0\x18ftypcrx \0\0\0\x01crx isom", "camera raw"),
        (b"<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (b"#EXTM3U\n#EXT-X-VERSION:3\n", "a playlist"),
    ],
)
@pytest.mark.parametrize("load", [load_picture, as_video])
def test_formats_known_by_their_signature(load, start, name):
    assert_unsupported(load, start + bytes(64), name)


@pytest.mark.parametrize(
    ("header", "name"), [(b"\xff\xc1\0\x11\x0c", "12-bit JPEG"), (b"\xff\xc5\0\x11\x08", "hierarchical JPEG")]
)
def test_jpeg_variants(header, name):
    assert_unsupported(load_picture, saved(PICTURE, "JPEG").replace(b"\xff\xc0\0\x11\x08", header), name)


def test_tiff_variants():
    assert_unsupported(load_picture, tiff_with(PICTURE, {259: 50002}), "TIFF with JPEG XL compression")
    assert_unsupported(load_picture, tiff_with(PICTURE, {259: 50001}), "TIFF with WebP compression")
    assert_unsupported(load_picture, tiff_with(Image.new("F", (8, 8)), {258: 64}), "64-bit float")


def test_a_bmp_that_wraps_a_png():
    data = saved(PICTURE, "BMP")
    assert_unsupported(load_picture, data[:30] + struct.pack("<I", 5) + data[34:], "BMP")


def test_heif_in_another_codec():
    assert_unsupported(load_picture, saved(PICTURE, "HEIF").replace(b"hvc1", b"vvc1"), "HEIF that holds VVC")


def test_a_video_sent_as_an_image_and_the_reverse():
    assert_unsupported(load_picture, read("reference.mp4"), "MP4")
    for kind in ("PNG", "JPEG", "WebP"):
        assert_unsupported(as_video, saved(PICTURE, kind), f"still {kind}")


@pytest.mark.parametrize(
    ("kind", "codec", "name"),
    [
        ("mxf", "mpeg2video", "MXF"),
        ("nut", "ffv1", "NUT"),
        ("rm", "rv10", "RealMedia"),
        ("swf", "flv", "SWF"),
        ("h264", "libx264", "raw video stream"),
        ("hevc", "libx265", "raw video stream"),
        ("mpeg2video", "mpeg2video", "raw video stream"),
    ],
)
def test_containers(kind, codec, name):
    assert_unsupported(as_video, encode([PIXELS] * 2, kind, codec, rate=25), name)


@pytest.mark.parametrize(
    ("kind", "codec", "tag", "other"),
    [
        ("mov", "qtrle", b"rle ", b"brhq"),
        ("avi", "mpeg4", b"FMP4", b"ZZZZ"),
        ("webm", "libvpx", b"V_VP8", b"V_AV9"),
    ],
)
def test_codecs(kind, codec, tag, other):
    setup = pixel_format("rgb24" if codec == "qtrle" else "yuv420p")
    data = encode([np.zeros((32, 32, 3), np.uint8)] * 2, kind, codec, setup=setup)
    assert_unsupported(as_video, data.replace(tag, other), other.decode())


def test_a_colour_matrix_that_ffmpeg_cannot_convert():
    ictcp = 14
    data = encode([PIXELS], setup=lambda stream: setattr(stream.codec_context, "colorspace", ictcp))
    assert_unsupported(as_video, data, "h264")


def test_an_encrypted_video():
    options = {"encryption_scheme": "cenc-aes-ctr", "encryption_key": "11" * 16, "encryption_kid": "22" * 16}
    assert_unsupported(as_video, encode([PIXELS] * 2, options=options), "encrypted")
