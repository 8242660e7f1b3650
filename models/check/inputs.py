"""The pictures and videos that a check gives to a model whose task needs some."""

import numpy as np
from PIL import Image

from models.check.measuring import gradient_image
from models.inputs import Inputs, Media
from models.spec import Spec
from models.spec.card import Card
from models.spec.tasks import Role

MIN_REFERENCE_SIDE = 64  # FLUX.2 refuses smaller pictures


def inputs_for(card: Card, spec: Spec) -> Inputs:
    """The fewest that the task takes. Some stock pipelines make their input's size, so it is the result's."""
    wanted = card.inputs_of(spec.task)
    return Inputs(*(_media(role, spec) for role in wanted.needs or wanted.takes[:1]))


def _media(role: Role, spec: Spec) -> Media:
    picture = gradient_image(spec.width, spec.height)
    if role == "last_image":
        return Media(role, [picture.transpose(Image.Transpose.ROTATE_180)], spec.num_frames - 1)
    if role == "mask":  # off centre, so that a mask that is flipped or inverted shows
        mask = Image.new("L", picture.size)
        mask.paste(255, (spec.width // 4, 0, spec.width, spec.height // 2))
        return Media(role, [mask])
    if role == "reference_images":
        side = max(MIN_REFERENCE_SIDE, min(picture.size))
        return Media(role, [gradient_image(side, side)])
    if role in ("video", "control_video"):
        moved = (np.roll(np.asarray(picture), frame, axis=1) for frame in range(spec.num_frames))
        return Media(role, [Image.fromarray(pixels) for pixels in moved])
    return Media(role, [picture])
