"""The sizes at which FLUX.1 Kontext and FLUX.2 klein see the pictures to edit. It does not import torch."""

import math

Size = tuple[int, int]  # width and height
MAX_REFERENCES = 4  # the limit that klein's authors give
_KONTEXT_WIDTHS = (672, 688, 720, 752, 800, 832, 880, 944, 1024)
_KONTEXT_HEIGHTS = (1568, 1504, 1456, 1392, 1328, 1248, 1184, 1104, 1024)
_UPRIGHT = tuple(zip(_KONTEXT_WIDTHS, _KONTEXT_HEIGHTS, strict=True))
KONTEXT_SIZES = tuple(sorted({*_UPRIGHT, *((height, width) for width, height in _UPRIGHT)}))
KLEIN_MAX_AREA = 1024 * 1024


def whole_tokens(size: Size, cell: int) -> Size:
    """Rounded down to tokens of `cell` x `cell` pixels."""
    return size[0] // cell * cell, size[1] // cell * cell


def kontext_size(size: Size, cell: int) -> Size:
    """Of the sizes that Kontext was trained on, the one with the nearest proportions."""
    width, height = whole_tokens(size, cell)
    return whole_tokens(min(KONTEXT_SIZES, key=lambda s: abs(width / height - s[0] / s[1])), cell)


def klein_size(size: Size) -> Size:
    """Shrunk to a megapixel if it is larger. The picture is then cropped to whole tokens."""
    scale = min(1.0, math.sqrt(KLEIN_MAX_AREA / math.prod(size)))
    return int(size[0] * scale), int(size[1] * scale)
