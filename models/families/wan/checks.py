"""Refuses the pictures and videos that a Wan task takes, where they cannot be applied to this request."""

from models.errors import Refused
from models.spec import Spec
from models.spec.card import Card


def check_inputs(card: Card, spec: Spec) -> None:
    if spec.task == "flf2v" and spec.num_frames == 1:
        raise Refused(
            f"a first and a last frame need num_frames of {1 + card.grid.num_frames.step} or more, not 1",
            "num_frames",
        )
    if spec.task == "extend" and spec.num_frames <= (overlap := card.inputs_of("extend").overlap):
        raise Refused(
            f"an extension begins with {overlap} frames of its source, so num_frames must be more than "
            f"that, not {spec.num_frames}",
            "num_frames",
        )
    given = {condition.role: condition for condition in spec.conditions}
    if mask := given.get("mask"):
        if "control_video" not in given:
            raise Refused("mask marks what to repaint in control_video; send that too, or omit mask", "mask")
        if mask.frames:  # unknown until the file has been decoded
            check_mask_frames(spec, mask.frames)


def check_mask_frames(spec: Spec, frames: int) -> None:
    if frames not in (1, spec.num_frames):
        raise Refused(
            f"mask must be one picture, or have the clip's {spec.num_frames} frames, not {frames}", "mask"
        )
