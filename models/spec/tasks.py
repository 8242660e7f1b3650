"""Tasks, and the pictures and videos that each one takes. A request's inputs decide its task."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# Each is the request field that carries it, except `overlap`: the last frames of a clip that is extended.
Role = Literal[
    "image", "last_image", "keyframes", "video", "mask", "control_video", "reference_images", "overlap"
]


@dataclass(frozen=True)
class Condition:
    """One input picture or video of a request, without its pixels."""

    role: Role
    frame: int = 0  # where a keyframe or the last image is in the clip
    strength: float = 1.0  # how closely the clip keeps to a keyframe
    # As the stages receive it. They are 0 until the file has been decoded.
    width: int = 0
    height: int = 0
    frames: int = 0


@dataclass(frozen=True)
class TaskInputs:
    """What one task takes. With `takes` but no `needs`, a request must have at least one of them."""

    needs: tuple[Role, ...] = ()
    takes: tuple[Role, ...] = ()
    strength: float | None = None  # the default of the request's `strength`; None if it does not apply
    max_references: int = 0
    overlap: int = 0  # for "extend": how many of the source's last frames the model continues from
    stretches: bool = True  # False if the family keeps a picture's proportions whatever the result's are
    defaults: Mapping[str, Any] = field(default_factory=dict)  # recommended in place of the card's

    @property
    def roles(self) -> tuple[Role, ...]:
        return self.needs + self.takes

    def fits(self, given: Collection[str]) -> bool:
        return set(self.needs) <= set(given) <= set(self.roles) and bool(given) == bool(self.roles)


# A card replaces an entry where its model takes more or less, or has another default.
TASKS: Mapping[str, TaskInputs] = {
    "t2v": TaskInputs(),  # text to video, or to an image
    "i2v": TaskInputs(("image",)),  # from a first frame
    "flf2v": TaskInputs(("image", "last_image")),  # from a first frame to a last one
    "keyframes": TaskInputs(takes=("image", "last_image", "keyframes")),
    "v2v": TaskInputs(("video",), strength=0.8),  # video to video
    "control": TaskInputs(takes=("control_video", "mask", "reference_images"), max_references=8),
    "extend": TaskInputs(("overlap",)),  # without it, an extension uses "i2v" on the last frame
    "i2i": TaskInputs(("image",), strength=0.8),  # image to image
    "inpaint": TaskInputs(("image", "mask"), strength=1.0),
    # Editing by instruction. A request's `image` becomes the first of the references.
    "edit": TaskInputs(("reference_images",), max_references=1, stretches=False),
}
