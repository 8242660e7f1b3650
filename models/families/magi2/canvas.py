"""The sheet that an input picture is fitted on. It needs no torch, so a request can be checked early."""

from models.errors import Refused

CANVAS_MULTIPLE = 32


def canvas_size(picture: tuple[int, int], side: int) -> tuple[int, int]:
    """The size to letterbox an input image to: its own aspect ratio, with `side` as the longer side."""
    w, h = picture
    canvas = (side, h * side // w) if w > h else (w * side // h, side)
    if min(canvas) < CANVAS_MULTIPLE:
        message = f"image is {w}x{h}, too narrow: at this size the limit is {side / CANVAS_MULTIPLE:g} to 1"
        raise Refused(message, "image")
    return canvas
