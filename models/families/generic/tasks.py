"""Which tasks a generic pipeline has, and which parameter of its call takes each input."""

from collections.abc import Mapping
from typing import Any

from models.families.generic import pipeline_table as table
from models.families.generic.signature import Signature
from models.spec.tasks import Role, TaskInputs

# The call's parameter for each role. The first that it has is used.
PARAMETERS: Mapping[Role, tuple[str, ...]] = {
    "image": ("control_image", "image"),
    "reference_images": ("image",),
    "last_image": ("last_image",),
    "mask": ("mask_image",),
    "video": ("video",),
    "control_video": ("control_video",),
}
FRAME_COUNTS = ("num_frames", "video_length", "frames")


def input_tasks(pipeline: str, call: Signature, configs: Mapping[str, Any]) -> dict[str, TaskInputs]:
    """The tasks that take pictures or video. `configs` merges the index and the denoiser's config."""
    if pipeline in table.MAX_REFERENCES:
        most, stretches = table.MAX_REFERENCES[pipeline], pipeline in table.STRETCHES_REFERENCE
        return {"edit": TaskInputs(("reference_images",), max_references=most, stretches=stretches)}
    if pipeline == "HunyuanVideo15ImageToVideoPipeline":  # it crops
        return {"i2v": TaskInputs(("image",), stretches=False)}
    if pipeline not in table.VARIANT_OF and pipeline not in table.TAKES_FIRST_FRAME:
        return {}
    strength = call.defaults.get("strength")
    if "control_video" in call:
        return {"control": TaskInputs(("control_video",))}
    if "control_image" in call:
        return {"control": TaskInputs(("image",))}
    if "image" not in call:  # beside `image`, a `video` is a clip to continue and not one to redraw
        return {"v2v": TaskInputs(("video",), strength=strength)}
    if call.first(*FRAME_COUNTS):
        return _from_frames(call, configs)
    if "mask_image" in call:
        return {"inpaint": TaskInputs(("image", "mask"), strength=strength)}
    return {"i2i": TaskInputs(("image",), strength=strength)}


def _from_frames(call: Signature, configs: Mapping[str, Any]) -> dict[str, TaskInputs]:
    """Wan's and SkyReels' calls have `last_image` whether or not the checkpoint can use it."""
    first, both = {"i2v": TaskInputs(("image",))}, {"flf2v": TaskInputs(("image", "last_image"))}
    if "last_image" not in call or configs.get("expand_timesteps"):
        return first
    if configs.get("pos_embed_seq_len"):  # it has positions for the CLIP tokens of exactly two pictures
        return both
    return first if configs.get("image_dim") else first | both


def makes_clips(call: Signature, tasks: Mapping[str, TaskInputs]) -> bool:
    """A call without a frame count still makes a clip if it is given one."""
    roles = {role for inputs in tasks.values() for role in inputs.roles}
    return bool(call.first(*FRAME_COUNTS) or roles & {"video", "control_video"})


def input_parameters(call: Signature, tasks: Mapping[str, TaskInputs]) -> set[str]:
    """The parameters of the call that these tasks' requests fill."""
    names = [call.first(*PARAMETERS[role]) for inputs in tasks.values() for role in inputs.roles]
    return {name for name in names if name}
