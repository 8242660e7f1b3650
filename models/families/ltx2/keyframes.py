"""Where LTX-2 puts a keyframe. Its pipeline counts latent frames, each of which covers several frames."""

from models.errors import Refused
from models.spec import Spec


def uses_condition_pipeline(spec: Spec) -> bool:
    """Two stages need it for a first frame too: no other pipeline gives the picture to the second stage."""
    return spec.task in ("keyframes", "extend") or (spec.task == "i2v" and bool(spec.two_stage))


def placed_at(frame: int, stride: int) -> int:
    """The start of the latent frame that holds `frame`. The first holds one frame, the others `stride`."""
    return frame and (frame - 1) // stride * stride + 1


def keyframe_warnings(spec: Spec, stride: int) -> list[str]:
    """Says which pictures are moved. Refuses two that would land on the same frame."""
    taken: dict[int, int] = {}
    warnings = []
    for condition in spec.conditions:
        frame, place = condition.frame, placed_at(condition.frame, stride)
        if place in taken:
            raise Refused(
                f"this model takes one picture for frames {place} to {place + stride - 1}, but there are "
                f"pictures for {taken[place]} and {frame}; move or remove one",
                "keyframes",
            )
        taken[place] = frame
        if place != frame:
            name = "last_image" if condition.role == "last_image" else f"the keyframe for frame {frame}"
            warnings.append(
                f"{name} is placed at frame {place}, where the latent frame for frames {place} to "
                f"{place + stride - 1} starts; only frame 0 and frames {stride}k+1 are exact"
            )
    return warnings
