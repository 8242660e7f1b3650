"""Decodes HDR and linear pictures at their full bit depth.

Pillow reduces colour to 8 bits, and converting that to sRGB magnifies the rounding into tints and bands.
"""

import io

import av
import numpy as np
import pillow_heif
from av.stream import Disposition
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT

_PNG_DEPTH_AT = 24


def decode_16_bit(picture: Image.Image, data: bytes) -> np.ndarray | None:
    """uint16 RGB of `picture`, which Pillow loaded from `data`, or None if Pillow's pixels must do."""
    try:
        if picture.format == "PNG" and data[_PNG_DEPTH_AT] == 16 and "transparency" not in picture.info:
            return _png(data)
        if picture.has_transparency_data:  # it may be premultiplied, which Pillow undoes
            return None
        if picture.format == "AVIF":
            return _avif(data, picture.size)
    except av.FFmpegError:
        return None
    if picture.format == "HEIF" and picture.mode == "RGB" and picture.info["bit_depth"] > 8:
        return np.asarray(pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False))
    return None


def colour_key_alpha(picture: Image.Image, data: bytes) -> Image.Image:
    """The opacity of a PNG in which one colour is transparent. The key has the file's depth, not Pillow's."""
    key, depth = picture.info["transparency"], data[_PNG_DEPTH_AT]
    if picture.mode == "RGB":
        pixels = _png(data) if depth == 16 else np.asarray(picture)
        opaque = np.any(pixels != np.array(key, np.uint16), axis=2)
    elif depth == 1:
        opaque = np.asarray(picture) != bool(key)
    else:
        top = 2**depth - 1
        opaque = np.asarray(picture) != (key * 255 // top if depth < 8 and key <= top else key)
    return Image.fromarray(opaque).convert("L")


def _png(data: bytes) -> np.ndarray | None:
    codec = av.CodecContext.create("png", "r")
    assert isinstance(codec, VideoCodecContext)
    frames = codec.decode(av.Packet(data)) + codec.decode(None)
    return _rgb(frames[0]) if frames else None


def _avif(data: bytes, size: tuple[int, int]) -> np.ndarray | None:
    """None for a grid, since FFmpeg gives its tiles one by one."""
    limits = {"max_pixels": str(2 * size[0] * size[1])}
    with av.open(io.BytesIO(data), "r", "mov", options=limits, metadata_errors="replace") as container:
        for stream in container.streams.video:
            if stream.disposition & Disposition.default and stream.codec_context:
                stream.codec_context.options = limits
                frame = next(container.decode(stream), None)
                return _rgb(frame) if frame and (frame.width, frame.height) == size else None
    return None


def _rgb(frame: av.VideoFrame) -> np.ndarray:
    rgb = VideoReformatter().reformat(
        frame, format="rgb48le", src_color_range=frame.color_range, interpolation=SCALING, threads=1
    )
    return rgb.to_ndarray()
