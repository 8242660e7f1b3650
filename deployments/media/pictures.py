"""Decodes a picture file to what a viewer would show: upright, opaque, 8-bit sRGB."""

import contextlib
import io

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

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
    picture = _decode(data)
    transpose = _exif_transpose(picture)
    picture = flatten(_to_8_bit(picture), picture.info.get("icc_profile"))
    picture.info = {}  # so that nothing downstream applies the orientation or the profile again
    return picture if transpose is None else picture.transpose(transpose)


def flatten(picture: Image.Image, profile: bytes | None = None) -> Image.Image:
    """Convert to sRGB, and composite any transparency over white."""
    if not picture.has_transparency_data:
        return _to_srgb(picture, profile)
    picture = picture.convert("LA" if picture.mode in ("1", "L", "LA") else "RGBA")
    canvas = Image.new("RGB", picture.size, "white")
    canvas.paste(_to_srgb(picture, profile), mask=picture.getchannel("A"))
    return canvas


def _decode(data: bytes) -> Image.Image:
    limit = f"the limit is {MAX_PIXELS:,} pixels"
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise Refused(f"the image is too large: {picture.width}x{picture.height}; {limit}")
        picture.load()
    except Refused:
        raise
    except Image.DecompressionBombError:
        raise Refused(f"the image is too large; {limit}") from None
    except UnidentifiedImageError:
        raise Refused(
            f"the file is not an image in a supported format ({', '.join(FORMATS)}), "
            "or its header is truncated or damaged"
        ) from None
    except Exception as error:  # each decoder has its own ways to fail
        raise Refused(f"the image is truncated or damaged: {str(error).strip()}") from None
    return picture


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


def _to_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    if picture.mode not in ("CMYK", "L", "RGB"):
        picture = picture.convert("L" if picture.mode in ("1", "LA") else "RGB")
    if profile:
        # Like viewers, ignore an ICC profile that is broken or made for another colour model.
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            converted = ImageCms.profileToProfile(
                picture, source, ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            if converted is not None:
                return converted
    return picture.convert("RGB")
