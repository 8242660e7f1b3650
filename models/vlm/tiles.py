"""Keep processors from cutting a small or low-detail picture into many enlarged tiles."""

import math
from typing import Any

from PIL import Image

from models.vlm.chat import PICTURE_SIDE, Picture, shrink


def fit(pictures: list[Picture], processor: Any) -> tuple[list[Image.Image], dict[str, Any]]:
    """The images for an image processor, and its options.

    Options hold for all the pictures of a prompt, so what differs between them is done by resizing.
    Processors not named here already spend tokens by area, or the same on every picture.
    """

    def shrunk(tile: int, most: int = PICTURE_SIDE["high"]) -> list[Image.Image]:
        sides = [min(PICTURE_SIDE[p.detail], tile if p.detail == "low" else most) for p in pictures]
        return [shrink(picture.image, side) for picture, side in zip(pictures, sides, strict=True)]

    if getattr(processor, "do_image_splitting", False) and hasattr(processor, "max_image_size"):  # SmolVLM
        tile = processor.max_image_size["longest_edge"]
        images = shrunk(tile, processor.size["longest_edge"])
        if all(max(image.size) <= tile for image in images):
            return images, {"do_image_splitting": False}
        return images, {"do_resize": False}

    if hasattr(processor, "crop_to_patches"):  # InternVL picks its grid by shape alone
        tile = processor.size["height"]
        images = shrunk(tile)
        needed = max(math.ceil(image.width / tile) * math.ceil(image.height / tile) for image in images)
        if needed > 1:
            square = (tile, tile), Image.Resampling.BICUBIC
            images = [image.resize(*square) if max(image.size) <= tile else image for image in images]
        return images, {"max_patches": min(needed, processor.max_patches)}

    return shrunk(getattr(processor, "scale_resolution", PICTURE_SIDE["low"])), {}  # MiniCPM-V's tile
