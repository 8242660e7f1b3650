"""What the editing pipelines cannot take, so that it is refused before the request queues."""

from models.errors import Refused
from models.families.generic import pipeline_table as table

_PLACEHOLDER = "<|image_pad|>"


def check_reference(pipeline: str, width: int, height: int) -> None:
    side, ratio = table.REFERENCE_LIMITS.get(pipeline, (1, None))
    if min(width, height) < side:
        raise Refused(
            f"a picture to edit needs at least {side} pixels on each side, and this one is {width}x{height}",
            "reference_images",
        )
    if ratio and max(width, height) > ratio * min(width, height):
        raise Refused(
            f"a picture to edit may be at most {ratio} times as long as it is wide, and this one is "
            f"{width}x{height}; crop it",
            "reference_images",
        )


def check_instruction(field: str, text: str | None) -> None:
    """Qwen's processor looks for a picture wherever this token stands."""
    if text and _PLACEHOLDER in text:
        raise Refused(f"{field} may not contain {_PLACEHOLDER}, which stands for a picture; remove it", field)
