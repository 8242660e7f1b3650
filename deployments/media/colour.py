"""Converts pixels to opaque 8-bit sRGB: ICC profiles, gamma, wide gamuts, HDR tone mapping and alpha.

FFmpeg can tone-map too, but takes seconds to build its tables for each file, and darkens HLG.
"""

import contextlib
import io
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image, ImageCms

# The CIE x and y of white, red, green and blue, in the order of PNG's cHRM chunk.
Primaries = tuple[float, ...]
Transfer = Literal["srgb", "pq", "hlg"] | float  # a number is the exponent that gives linear light

BT709: Primaries = (0.3127, 0.3290, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
BT2020: Primaries = (0.3127, 0.3290, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046)
_P3 = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)

# By their CICP codes (ITU-T H.273). The other codes in use are close enough to sRGB to be shown as it.
_CICP_PRIMARIES = {1: BT709, 9: BT2020, 11: (0.314, 0.351, *_P3), 12: (0.3127, 0.3290, *_P3)}
_CICP_TRANSFERS: dict[int, Transfer] = {8: 1.0, 16: "pq", 18: "hlg"}

_PEAK_NITS: dict[Transfer, int] = {"pq": 10_000, "hlg": 1_000}
_REFERENCE_WHITE_NITS = 203  # the HDR level of a sheet of white paper (ITU-R BT.2408)
_KNEE = 0.5  # tone mapping leaves light up to this share of reference white unchanged
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_STRIP_PIXELS = 1 << 16  # converted at a time, so that a large picture is never held as floats


@dataclass(frozen=True)
class ColourSpace:
    """What a file's RGB values mean. The default is sRGB."""

    transfer: Transfer = "srgb"
    primaries: Primaries = BT709
    full_range: bool = True
    icc_profile: bytes | None = None  # if present, it is used instead of the other fields

    @classmethod
    def from_cicp(cls, primaries: int, transfer: int, full_range: bool = True) -> "ColourSpace":
        curve = _CICP_TRANSFERS.get(transfer, "srgb")
        untagged = BT2020 if curve in _PEAK_NITS else BT709
        return cls(curve, _CICP_PRIMARIES.get(primaries, untagged), full_range)

    @property
    def needs_high_depth(self) -> bool:
        """Whether `array_to_srgb` converts it, which gives better results from 16 bits."""
        return self != SRGB and not self.icc_profile

    @property
    def is_hdr(self) -> bool:
        return self.transfer in _PEAK_NITS


SRGB = ColourSpace()


def flatten(picture: Image.Image, space: ColourSpace) -> Image.Image:
    """Convert to sRGB, and composite any transparency over white."""
    if not picture.has_transparency_data:
        return _to_srgb(picture, space)
    picture = picture.convert("LA" if picture.mode in ("1", "L", "LA") else "RGBA")
    canvas = Image.new("RGB", picture.size, "white")
    canvas.paste(_to_srgb(picture, space), mask=picture.getchannel("A"))
    return canvas


def array_to_srgb(pixels: np.ndarray, space: ColourSpace) -> np.ndarray:
    """Convert uint8 or uint16 RGB, [height, width, 3], to uint8 sRGB."""
    signal = np.linspace(0, 1, np.iinfo(pixels.dtype).max + 1)
    if not space.full_range:
        signal = ((signal * 255 - 16) / 219).clip(0, 1)
    to_linear = _linearise(signal, space.transfer).astype(np.float32)
    to_xyz = _rgb_to_xyz(space.primaries)
    to_bt709 = np.linalg.solve(_rgb_to_xyz(BT709), _adapt_white(space.primaries) @ to_xyz).astype(np.float32)
    result = np.empty(pixels.shape, np.uint8)
    source, target = pixels.reshape(-1, 3), result.reshape(-1, 3)
    for start in range(0, len(source), _STRIP_PIXELS):
        strip = slice(start, start + _STRIP_PIXELS)
        light = to_linear.take(source[strip].T)  # [3, pixels]
        if space.transfer == "hlg":  # the OOTF of a 1,000-nit display, from scene light to display light
            light *= np.einsum("c,cp->p", to_xyz[1].astype(np.float32), light) ** 0.2
        light = np.einsum("dc,cp->dp", to_bt709, light).clip(min=0)  # `@` would start BLAS threads
        if space.is_hdr:
            light = _tone_map(light, _PEAK_NITS[space.transfer] / _REFERENCE_WHITE_NITS)
        encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        target[strip] = (encoded.clip(0, 1) * 255).round().T
    return result


def _to_srgb(picture: Image.Image, space: ColourSpace) -> Image.Image:
    if picture.mode not in ("CMYK", "L", "RGB"):
        picture = picture.convert("L" if picture.mode in ("1", "LA") else "RGB")
    if space.icc_profile:
        # Like viewers, ignore an ICC profile that is broken or made for another colour model.
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(space.icc_profile))
            converted = ImageCms.profileToProfile(
                picture, source, ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            if converted is not None:
                return converted
    elif space != SRGB:
        return Image.fromarray(array_to_srgb(np.asarray(picture.convert("RGB")), space))
    return picture.convert("RGB")


def _linearise(signal: np.ndarray, transfer: Transfer) -> np.ndarray:
    """From stored values to linear light, both from 0 to 1. PQ and HLG are defined in ITU-R BT.2100."""
    if transfer == "pq":
        root = signal ** (1 / 78.84375)
        return ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    if transfer == "hlg":
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright)
    if transfer == "srgb":
        return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return signal**transfer


def _tone_map(light: np.ndarray, peak: float) -> np.ndarray:
    """Compress everything above the knee with an extended Reinhard curve that takes `peak` to white.

    `light` is 1 at the peak, and `peak` is in reference whites. The three channels are scaled alike,
    which keeps the hue.
    """
    light = light * peak
    brightest = light.max(axis=0).clip(min=_KNEE)
    excess, most = (brightest - _KNEE) / (1 - _KNEE), (peak - _KNEE) / (1 - _KNEE)
    compressed = _KNEE + (1 - _KNEE) * excess * (1 + excess / most**2) / (1 + excess)
    return light * (compressed.clip(max=1) / brightest)


def _xyz(primaries: Primaries) -> np.ndarray:
    """White, red, green and blue as columns, each of luminance 1."""
    x, y = np.array(primaries[0::2]), np.array(primaries[1::2])
    return np.stack([x, y, 1 - x - y]) / y


def _rgb_to_xyz(primaries: Primaries) -> np.ndarray:
    columns = _xyz(primaries)
    return columns[:, 1:] * np.linalg.solve(columns[:, 1:], columns[:, 0])


def _adapt_white(primaries: Primaries) -> np.ndarray:
    """The Bradford chromatic adaptation, in XYZ, from this white point to that of sRGB."""
    gain = (_BRADFORD @ _xyz(BT709)[:, 0]) / (_BRADFORD @ _xyz(primaries)[:, 0])
    return np.linalg.solve(_BRADFORD, gain[:, None] * _BRADFORD)


def is_gamut(primaries: Primaries) -> bool:
    """Whether these are real colours that form a triangle around their white."""
    if len(primaries) != 8 or min(primaries[1::2]) <= 0 or max(primaries) > 1:
        return False
    return abs(np.linalg.det(_xyz(primaries)[:, 1:])) > 1e-6 and bool((_rgb_to_xyz(primaries)[1] > 0).all())
