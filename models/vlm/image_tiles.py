"""Resizes images so that a processor does not enlarge a small or low-detail one into many tiles."""

import math
from typing import Any

from PIL import Image

from models.vlm.chat import PICTURE_SIDE, ImagePart, downscale


def resize_for_processor(
    pictures: list[ImagePart], processor: Any
) -> tuple[list[Image.Image], dict[str, Any]]:
    """Returns the resized images, and the keyword arguments for the image processor.

    Those arguments apply to all of a prompt's images, so `detail` is applied per image by resizing. Other
    processors need no arguments: their token count follows an image's area, or is constant.
    """

    def shrunk(tile: int, most: int = PICTURE_SIDE["high"]) -> list[Image.Image]:
        sides = [min(PICTURE_SIDE[p.detail], tile if p.detail == "low" else most) for p in pictures]
        return [downscale(picture.image, side) for picture, side in zip(pictures, sides, strict=True)]

    if getattr(processor, "do_image_splitting", False) and hasattr(processor, "max_image_size"):  # SmolVLM
        tile = processor.max_image_size["longest_edge"]
        images = shrunk(tile, processor.size["longest_edge"])
        if all(max(image.size) <= tile for image in images):
            return images, {"do_image_splitting": False}
        return images, {"do_resize": False}

    # InternVL chooses its tile grid by aspect ratio alone, whatever the size.
    if hasattr(processor, "crop_to_patches"):
        tile = processor.size["height"]
        images = shrunk(tile)
        needed = max(math.ceil(image.width / tile) * math.ceil(image.height / tile) for image in images)
        if needed > 1:
            square = (tile, tile), Image.Resampling.BICUBIC
            images = [image.resize(*square) if max(image.size) <= tile else image for image in images]
        return images, {"max_patches": min(needed, processor.max_patches)}

    # `scale_resolution` is MiniCPM-V's tile size.
    return shrunk(getattr(processor, "scale_resolution", PICTURE_SIDE["low"])), {}
