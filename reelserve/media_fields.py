"""The request fields that hold pictures and videos, and what they say about the result."""

from collections.abc import Callable, Mapping
from typing import Any

VIDEO_FIELDS = ("video", "control_video")
LIST_FIELDS = ("keyframes", "reference_images")
MEDIA_FIELDS = ("image", "last_image", "mask", *VIDEO_FIELDS, *LIST_FIELDS)
# Each of these has a meaning only if the result has several frames.
MOVING_FIELDS = ("last_image", "keyframes", *VIDEO_FIELDS)


def with_media(fields: Mapping[str, Any], convert: Callable[[str, Any], Any]) -> dict[str, Any]:
    """`fields` with `convert(field, file)` in place of each file.

    A list or a keyframe of the wrong shape is left as it is, for the request's validation to refuse.
    """

    def entry(name: str, value: Any) -> Any:
        if name != "keyframes":
            return convert(name, value)
        if isinstance(value, Mapping) and "image" in value:
            return {**value, "image": convert(name, value["image"])}
        return value

    converted = dict(fields)
    for name in MEDIA_FIELDS:
        if name not in LIST_FIELDS and fields.get(name) is not None:
            converted[name] = entry(name, fields[name])
        elif isinstance(fields.get(name), list | tuple):
            converted[name] = [entry(name, each) for each in fields[name]]
    return converted


def makes_clip(output_format: str, fields: Mapping[str, Any]) -> bool:
    """A WebP can be either. It is a still image unless the request asks for more than one frame."""
    if output_format != "webp":
        return output_format not in ("png", "jpeg", "jpg")
    moving = any(fields.get(name) is not None for name in ("seconds", *MOVING_FIELDS))
    return moving or fields.get("num_frames") not in (None, 1)
