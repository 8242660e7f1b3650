"""What a request's pictures and videos amount to, in frames and pixels.

A request is checked before its files are decoded, and again afterwards. Until then an input has no size, and
counts as the least that it can be.
"""

import math
from dataclasses import dataclass
from typing import Literal

from models.families.flux.references import KONTEXT_SIZES, Size, klein_size, kontext_size, whole_tokens
from models.spec import Spec
from models.spec.tasks import TASKS, Condition

WHOLE_CLIPS = ("video", "control_video")  # these inputs are as long as the result
# The result's size, the picture's own, the nearest that Kontext knows, at most a megapixel, or a megapixel.
Scaling = Literal["result", "own", "kontext", "shrunk", "megapixel"]


def conditions_of(spec: Spec) -> tuple[Condition, ...]:
    """A spec that lists no inputs, such as a card's default, counts with the fewest that its task takes."""
    if spec.conditions or spec.task not in TASKS:
        return spec.conditions
    inputs = TASKS[spec.task]
    return tuple(Condition(role) for role in inputs.needs or inputs.takes[:1])


def references_of(spec: Spec) -> list[Condition]:
    return [each for each in conditions_of(spec) if each.role == "reference_images"]


def frames_of(condition: Condition, spec: Spec) -> int:
    return spec.num_frames if condition.role in WHOLE_CLIPS else max(1, condition.frames)


@dataclass(frozen=True)
class EditedPictures:
    """The sizes at which a model sees the pictures of an "edit"."""

    scaling: Scaling = "result"
    cell: int = 1  # the pixels along each side of a token

    def sizes(self, spec: Spec) -> list[Size]:
        return [self._size(each, spec) for each in references_of(spec)] if spec.task == "edit" else []

    def _size(self, picture: Condition, spec: Spec) -> Size:
        size = max(picture.width, self.cell), max(picture.height, self.cell)
        if self.scaling == "result":
            return spec.width, spec.height
        if self.scaling == "megapixel":  # in the picture's proportions, which hardly change the count
            return 1024, 1024
        if self.scaling == "kontext":
            return kontext_size(size, self.cell) if picture.width else min(KONTEXT_SIZES, key=math.prod)
        return whole_tokens(klein_size(size) if self.scaling == "shrunk" else size, self.cell)
