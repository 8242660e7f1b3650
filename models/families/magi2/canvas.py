"""The sheet that an input picture is fitted on. It needs no torch, so a request can be checked early."""

from models.errors import Refused

GRID = 32


def canvas_for(picture: tuple[int, int], side: int) -> tuple[int, int]:
    """The picture keeps its shape; `side` is its longer one."""
    w, h = picture
    canvas = (side, h * side // w) if w > h else (w * side // h, side)
    if min(canvas) < GRID:
        message = f"image is {w}x{h}, too narrow: at this size the limit is {side / GRID:g} to 1"
        raise Refused(message, "image")
    return canvas
