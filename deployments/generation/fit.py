"""`fit`: brings a picture whose proportions differ from the result's into its frame."""

import math

from PIL import Image, ImageOps

from deployments.generation.exact_size import Size
from models.spec.card import Card

MAX_DISTORTION = 0.05
_RESAMPLING = Image.Resampling.LANCZOS


def distortion(size: Size, target: Size) -> float:
    """How much stretching `size` to `target` changes its proportions: 0.1 is a tenth wider or taller."""
    ratio = size[0] * target[1] / (size[1] * target[0])
    return max(ratio, 1 / ratio) - 1


def fitted(picture: Image.Image, target: Size, fit: str) -> Image.Image:
    """A picture that is to be stretched stays as it is, so that the family resizes it as diffusers does."""
    # The grid, or a model's few named sizes, may leave even a matched size too far from the picture's.
    if fit == "crop" or (fit == "match" and distortion(picture.size, target) > MAX_DISTORTION):
        return ImageOps.fit(picture, target, _RESAMPLING)
    if fit == "pad":
        scale = min(target[0] / picture.width, target[1] / picture.height)
        width, height = (max(1, round(side * scale)) for side in picture.size)
        canvas = Image.new(picture.mode, target)  # black, which in a mask means "keep"
        corner = (target[0] - width) // 2, (target[1] - height) // 2
        canvas.paste(picture.resize((width, height), _RESAMPLING), corner)
        return canvas
    return picture


def stretch_warning(role: str, size: Size, target: Size) -> str:
    return (
        f"{role} is {size[0]}x{size[1]} and is stretched to {target[0]}x{target[1]}, which changes its "
        f"proportions by {distortion(size, target):.0%}; to keep them, send fit: crop, pad or match"
    )


def matching_size(card: Card, size: Size, area: int) -> Size:
    """The valid size of about `area` pixels whose proportions are nearest to those of `size`."""
    scale = math.sqrt(area / (size[0] * size[1]))
    widths, heights = (
        card.grid.width.neighbours(size[0] * scale),
        card.grid.height.neighbours(size[1] * scale),
    )
    valid = list(card.resolutions.values()) or [(width, height) for width in widths for height in heights]

    def cost(candidate: Size) -> float:
        """A change of proportions shows more than a change of area."""
        return 4 * distortion(size, candidate) + abs(math.log(candidate[0] * candidate[1] / area))

    return min(valid, key=cost)
