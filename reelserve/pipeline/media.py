"""Turns the pictures and videos that `Pipeline` is given into files, as the service would receive them."""

import io
import os
from collections.abc import Sequence
from pathlib import Path

import av
import numpy as np
from PIL import ExifTags, Image

from deployments.generation.input_files import naming_the_field
from deployments.media.inline import decode_inline
from deployments.media.media_file import MAX_FILE_BYTES, MediaFile
from deployments.media.mp4 import frame_rate
from deployments.media.source_video import is_video
from models.errors import Refused
from reelserve.client import Output
from reelserve.files import read_bytes
from reelserve.media_fields import VIDEO_FIELDS

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_MAY_MOVE = (*VIDEO_FIELDS, "mask")


def as_file(name: str, media: object, fps: float) -> MediaFile:
    """`name` is the field. Bare frames have no rate of their own, so they get `fps`."""
    with naming_the_field(name):
        if not _is_moving(media):
            return _file(media, on_disk=name in _MAY_MOVE)
        if name not in _MAY_MOVE:
            one = "its last_frame()" if isinstance(media, Output) else "one frame"
            raise Refused(f"this is a video, and a picture is needed; pass {one}")
        return media.data if isinstance(media, Output) else _encode_frames(media, fps)  # type: ignore[arg-type]


def holds_video(media: object) -> bool:
    """A file is judged by its content, so an animation is a video."""
    if isinstance(media, Output | Image.Image | np.ndarray | list | tuple):
        return _is_moving(media)
    with naming_the_field("source"):
        return is_video(_file(media, on_disk=True))


def _is_moving(media: object) -> bool:
    if isinstance(media, Output):
        return media.is_clip
    return isinstance(media, list | tuple) or (isinstance(media, np.ndarray) and media.ndim == 4)


def _file(media: object, on_disk: bool) -> MediaFile:
    match media:
        case bytes() | bytearray():
            return bytes(media)
        case Output():
            return media.data
        case Image.Image() | np.ndarray():
            return _encode_picture(_picture(media))
        case str() if not os.path.exists(os.path.expanduser(media)):  # noqa: PTH110, PTH111
            try:  # `Path.exists` would have raised for long base64 text
                return decode_inline(media)
            except Refused:
                raise Refused(f"{media!r:.200} is neither a file nor base64") from None
        case str() | os.PathLike():
            path = Path(media).expanduser().absolute()
            # A video is read as it is used, so its length costs no memory.
            return path if on_disk and path.is_file() else read_bytes(path, MAX_FILE_BYTES)
    raise Refused(f"pass a path, bytes or a PIL image, or an earlier result; not {type(media).__name__}")


def _picture(media: object) -> Image.Image:
    if isinstance(media, Image.Image):
        return media
    if not isinstance(media, np.ndarray):
        raise Refused(f"each frame must be a PIL image or a uint8 array, not {type(media).__name__}")
    if media.dtype != np.uint8 or media.ndim < 2 or media.shape[2:] not in ((), (3,), (4,)) or not media.size:
        raise Refused(
            "a picture or frame must be uint8 [height, width], with 3 or 4 channels last if it has colour; "
            f"not {media.dtype} {list(media.shape)}"
        )
    return Image.fromarray(media)


def _encode_picture(picture: Image.Image) -> bytes:
    """Keeps orientation, colour profile and transparency, to give the same result as the picture's file."""
    picture.load()
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = picture.getexif().get(ExifTags.Base.Orientation, 1)
    try:
        picture.save(file, "PNG" if picture.mode in _PNG_MODES else "TIFF", exif=exif, compress_level=1)
    except OSError as error:
        raise Refused(f"{error}; convert it to RGB") from None
    return file.getvalue()


def _encode_frames(frames: Sequence[object], fps: float) -> bytes:
    """As PNG frames in a MOV, which keeps every pixel, any transparency and the exact rate."""
    sizes, transparent = set(), False
    for picture in map(_picture, frames):
        sizes.add(picture.size)
        transparent |= picture.has_transparency_data
        if picture.mode.startswith(("I", "F")):  # Pillow would clip their values, not scale them
            raise Refused(f"frames must have 8 bits a channel, not mode {picture.mode}")
    if len(sizes) != 1:
        raise Refused("its frames must all have one size" if sizes else "it has no frames")
    mode, pixel_format = ("RGBA", "rgba") if transparent else ("RGB", "rgb24")
    with av.open(file := io.BytesIO(), "w", format="mov") as container:
        stream = container.add_stream("png", rate=frame_rate(fps), options={"compression_level": "1"})
        assert isinstance(stream, av.VideoStream)
        (stream.width, stream.height), stream.pix_fmt = sizes.pop(), pixel_format
        for picture in map(_picture, frames):
            pixels = np.asarray(picture.convert(mode))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format=pixel_format)))
        container.mux(stream.encode())
    return file.getvalue()
