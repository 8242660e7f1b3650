"""A `size` that is off the model's grid: the frames are made on the grid, then cropped and scaled to it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from deployments.ingress.schemas.clips import MAX_OUTPUT_SIDE
from models.errors import Refused
from models.spec.card import Card
from models.spec.grid import Range

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom


def parse_size(size: str) -> Size:
    width, _, height = size.lower().partition("x")
    if not (width.isdecimal() and height.isdecimal()):
        raise Refused(f"size must be WIDTHxHEIGHT, such as 1024x1024, or auto; not {size!r}", "size")
    return int(width), int(height)


def with_size_on_grid(card: Card, sent: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds the `width` and `height` to generate. `size` stays only if it is off the grid."""
    if "size" not in sent or "width" in sent:  # a stored job has both
        return sent
    wanted = parse_size(sent["size"])
    on_grid = _covering_size(card, wanted)
    fields = {**sent, "width": on_grid[0], "height": on_grid[1]}
    if on_grid == wanted:
        del fields["size"]
    else:
        fields |= default_output_size(sent, wanted)
    return fields


def default_output_size(sent: Mapping[str, Any], size: Size) -> dict[str, int]:
    """`size` as the output's fields, or nothing if the request has either of its own."""
    fields = {"output_width": size[0], "output_height": size[1]}
    return {} if fields.keys() & sent.keys() else fields


def centre_box(frame: Size, wanted: Size) -> Box:
    """The largest box in the middle of `frame` that has the proportions of `wanted`."""
    scale = min(frame[0] / wanted[0], frame[1] / wanted[1])
    width, height = (max(1, round(side * scale)) for side in wanted)
    left, top = (frame[0] - width) // 2, (frame[1] - height) // 2
    return left, top, left + width, top + height


def place_picture(picture: Image.Image, frame: Size, box: Box) -> Image.Image:
    """A frame that has `picture` in `box`, and its mirrored edges in the margins that are cropped.

    Stretching it over the whole frame would distort it, and the crop would then cut its edges off.
    """
    left, top, right, bottom = box
    pixels = np.asarray(picture.resize((right - left, bottom - top), Image.Resampling.LANCZOS))
    margins = (top, frame[1] - bottom), (left, frame[0] - right), (0, 0)
    return Image.fromarray(np.pad(pixels, margins[: pixels.ndim], mode="symmetric"))


def _covering_size(card: Card, wanted: Size) -> Size:
    """The smallest valid size that covers `wanted`, so that nothing is enlarged unless it has to be."""
    for name, side in zip(("width", "height"), wanted, strict=True):
        if side not in getattr(card.grid, name).values and not 2 <= side <= MAX_OUTPUT_SIDE:
            raise Refused(f"the {name} in size must be from 2 to {MAX_OUTPUT_SIDE}, not {side}", name)
    width, height = wanted
    if card.resolutions:
        sizes = sorted(card.resolutions.values(), key=lambda size: size[0] * size[1])
        return next((size for size in sizes if size[0] >= width and size[1] >= height), sizes[-1])
    grid = card.grid
    scale = max(1, grid.width.first / width, grid.height.first / height)
    scale = min(scale, grid.width.values[-1] / width, grid.height.values[-1] / height)
    return _round_up(grid.width, round(width * scale)), _round_up(grid.height, round(height * scale))


def _round_up(valid: Range, side: int) -> int:
    return next(value for value in valid.values if value >= side)
