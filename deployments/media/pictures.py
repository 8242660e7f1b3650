"""Decodes a picture file to what a viewer would show: upright, opaque, 8-bit sRGB."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, UnidentifiedImageError

from deployments.media import formats, headers
from deployments.media.colour import SRGB, ColourSpace, array_to_srgb, flatten
from deployments.media.high_depth import colour_key_alpha, decode_16_bit
from models.errors import Refused

MAX_PIXELS = 64_000_000  # a 61-megapixel camera fits

# An allowlist, because Pillow opens some formats (EPS) by running another program.
FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM")

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()


def load_picture(data: bytes) -> Image.Image:
    """Decode the file, judging its format by its bytes. An animation gives its first frame."""
    with decoding_errors(data, "image"):
        picture = _decode(data)
        space, box = headers.colour_space(picture, data), headers.crop_box(picture, data)
        if space.needs_high_depth and (pixels := decode_16_bit(picture, data)) is not None:
            converted = Image.fromarray(array_to_srgb(pixels, space))
            if picture.has_transparency_data:
                converted.putalpha(picture.getchannel("A"))
            converted.info = picture.info  # for its orientation
            picture, space = converted, SRGB
        return as_displayed(picture, space, box)


def load_alpha(data: bytes) -> Image.Image | None:
    """The opacity of each pixel of `load_picture`, or None if the file has no transparency."""
    with decoding_errors(data, "image"):
        picture = _decode(data)
        if picture.format == "PNG" and picture.mode != "P" and "transparency" in picture.info:
            info, picture = picture.info, Image.merge("LA", [colour_key_alpha(picture, data)] * 2)
            picture.info = info  # for its orientation
            return alpha_of(picture, None)
        return alpha_of(picture, headers.crop_box(picture, data))


def _decode(data: bytes) -> Image.Image:
    picture = Image.open(io.BytesIO(data), formats=FORMATS)
    if picture.width * picture.height > MAX_PIXELS:
        size = f"{picture.width}x{picture.height}"
        raise Refused(f"the image is too large: {size}; the limit is {MAX_PIXELS:,} pixels")
    picture.load()
    return picture


def as_displayed(picture: Image.Image, space: ColourSpace, box: headers.Box | None) -> Image.Image:
    """Convert from `space` to sRGB, crop to `box`, and apply the EXIF orientation."""
    transpose = _exif_transpose(picture)
    return _placed(flatten(_to_8_bit(picture), space), box, transpose)


def alpha_of(picture: Image.Image, box: headers.Box | None) -> Image.Image | None:
    """The opacity of each pixel of `as_displayed`, or None if the picture has no transparency."""
    if not picture.has_transparency_data:
        return None
    alpha = (picture if picture.mode in ("LA", "RGBA") else picture.convert("RGBA")).getchannel("A")
    return _placed(alpha, box, _exif_transpose(picture))


def displayed_size(picture: Image.Image, box: headers.Box | None) -> tuple[int, int]:
    width, height = (box[2] - box[0], box[3] - box[1]) if box else picture.size
    sideways = _exif_transpose(picture) in [_EXIF_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)]
    return (height, width) if sideways else (width, height)


def _placed(picture: Image.Image, box: headers.Box | None, transpose: Image.Transpose | None) -> Image.Image:
    picture.info = {}  # so that nothing downstream applies the orientation or the profile again
    if box:
        picture = picture.crop(box)
    return picture if transpose is None else picture.transpose(transpose)


@contextlib.contextmanager
def decoding_errors(data: bytes, noun: str, max_pixels: int = MAX_PIXELS) -> Iterator[None]:
    """Turn Pillow's failures into a refusal that says whether the file is unsupported or damaged."""
    try:
        yield
    except Refused:
        raise
    except Image.DecompressionBombError:
        raise Refused(f"the {noun} is too large; the limit is {max_pixels:,} pixels") from None
    except Exception as error:  # each decoder has its own ways to fail
        advice = f"send one of {', '.join(formats.PICTURES.values())}"
        if (name := formats.identify(data, formats.PICTURES)) is None:
            if other := formats.identify(data, formats.UNSUPPORTED):
                reason = f"it is {other}, which is unsupported"
            elif other := formats.identify(data, formats.VIDEOS):
                reason = f"it is {other}, a video format, which is unsupported here"
            else:
                reason = "its format is unknown or unsupported"
            raise Refused(f"the file is not an image that can be read: {reason}; {advice}") from None
        if variant := formats.unsupported_variant(data, name, error):
            raise Refused(f"{variant} is unsupported; save it as an ordinary PNG or JPEG") from None
        cause = f"its {name} header is invalid" if isinstance(error, UnidentifiedImageError) else error
        raise Refused(f"the {noun} is truncated or damaged: {str(cause).strip()}") from None


def _exif_transpose(picture: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # viewers show a picture whose metadata is broken
        return _EXIF_TRANSPOSES.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _to_8_bit(picture: Image.Image) -> Image.Image:
    """Scale 16-bit and float greyscale to 8 bits. Pillow does this for colour, but clips greyscale."""
    if picture.mode != "F" and not picture.mode.startswith("I"):
        return picture
    values = np.asarray(picture)
    tags = getattr(picture, "tag_v2", {})
    if picture.mode == "F":
        white = 1 if values.max() <= 1 else 255
    else:
        white = 4095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535
    levels = np.nan_to_num(values.astype(np.float32)) / max(white, values.max())
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # WhiteIsZero
        levels = 1 - levels
    if "transparency" in picture.info:
        levels[values == picture.info["transparency"]] = 1
    return Image.fromarray((levels.clip(0, 1) * 255).round().astype(np.uint8))
