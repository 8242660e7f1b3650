"""Carries a request's pictures and videos, as 8-bit pixels, to the call of a pipeline that runs whole."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from models.families.generic import Generic
from models.families.generic.tasks import PARAMETERS
from models.inputs import Inputs
from models.spec import Spec
from models.tensors import Tensors


def to_tensors(family: Generic, spec: Spec, inputs: Inputs) -> Tensors:
    """A tensor for each picture or video, named after its role and its place among the inputs."""
    # Many such pipelines make the picture's own size, whatever they are told. The rest resize as this does.
    resize = spec.task in ("i2i", "inpaint") or (spec.task == "edit" and "width" not in family.call)
    tensors = {}
    for place, media in enumerate(inputs):
        frames = media.frames
        if resize:
            frames = [frame.resize((spec.width, spec.height), Image.Resampling.LANCZOS) for frame in frames]
        tensors[f"{media.role}.{place}"] = torch.from_numpy(np.stack([np.asarray(frame) for frame in frames]))
    return tensors


def to_arguments(family: Generic, spec: Spec, tensors: Tensors) -> dict[str, Any]:
    """The call's arguments for what `to_tensors` gave."""
    arguments = {}
    for role in family.card.inputs_of(spec.task).roles:
        clips = [pixels.cpu() for name, pixels in tensors.items() if name.startswith(f"{role}.")]
        frames = [Image.fromarray(frame) for clip in clips for frame in clip.numpy()]
        as_list = role in ("video", "control_video") or len(frames) > 1
        arguments[str(family.call.first(*PARAMETERS[role]))] = frames if as_list else frames[0]
    return arguments
