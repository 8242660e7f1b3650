"""Reads masks as greyscale, white where the picture is repainted.

Where a file has transparency, what is transparent is repainted. Otherwise what is white is. Editors save
black-and-white masks with an alpha channel that is opaque everywhere, so that counts as none.
"""

from collections.abc import Generator

from PIL import Image, ImageChops

from deployments.media.frames import Frame, size_within
from deployments.media.media_file import MediaFile
from deployments.media.pictures import load_alpha, load_picture
from deployments.media.source_video import render_at
from deployments.media.videos import open_video

_OPAQUE = 250  # and above, since lossy codecs do not keep 255


def load_mask(data: bytes) -> Image.Image:
    alpha = load_alpha(data)
    if alpha is not None and _has_holes(alpha):
        return ImageChops.invert(alpha)
    return load_picture(data).convert("L")


def mask_frames_at(source: MediaFile, fps: float, side: int) -> Generator[Image.Image, None, None]:
    """The masks that go with `frames_at`.

    One rule holds for the whole video: if any frame has transparency, an opaque one repaints nothing.
    """
    transparent = False
    with open_video(source) as video:
        for frame in video.frames:
            alpha = frame.render_alpha(side)
            if alpha is None or (transparent := _has_holes(alpha)):
                break
    yield from render_at(source, fps, side, _transparent_part if transparent else _white_part)


def _has_holes(alpha: Image.Image) -> bool:
    return any(alpha.histogram()[:_OPAQUE])


def _transparent_part(frame: Frame, side: int) -> Image.Image:
    alpha = frame.render_alpha(side)
    return Image.new("L", size_within(frame.size, side)) if alpha is None else ImageChops.invert(alpha)


def _white_part(frame: Frame, side: int) -> Image.Image:
    return frame.render(side).convert("L")
