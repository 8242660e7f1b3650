"""Where a request's pictures go in the clip, for the tasks that fix some of its frames."""

from PIL.Image import Image

from models.inputs import Inputs
from models.spec import Spec


def given_frames(spec: Spec, inputs: Inputs) -> list[Image | None]:
    """An entry for each frame of the clip: None where the model is to make it."""
    first, last = inputs.frames("image") + inputs.frames("overlap"), inputs.frames("last_image")
    return [*first, *[None] * (spec.num_frames - len(first) - len(last)), *last]
