"""Which stock pipeline a family follows, and the call that asks it for the same thing as a request."""

import inspect
from typing import Any

import diffusers
import torch

from models.check.measuring import pictures_for
from models.checkpoint import INDEX
from models.families.flux import Flux
from models.families.flux2 import Klein
from models.families.generic import Generic
from models.families.generic.card import FRAME_COUNTS, FRAME_RATES
from models.families.ltx import Ltx
from models.families.ltx.config import on_distilled_schedule
from models.families.ltx2 import STG_BLOCKS, Ltx2
from models.families.protocol import Family
from models.spec import GUIDANCE_FIELDS, Spec


def stock_class(family: Family, task: str) -> Any:
    """None for a model that diffusers lacks, and for a plug-in that brings stages of its own."""
    loaders = family.load_text, family.load_denoiser, family.load_vae
    built_in = all(load.__module__.startswith("models.families.") for load in loaders)
    if not built_in or family.checkpoint.file(INDEX) is None:
        return None
    name = str(family.checkpoint.json(INDEX).get("_class_name"))
    if isinstance(family, Ltx) and family.conditioned:
        name = "LTXConditionPipeline"
    elif not isinstance(family, Generic):  # one checkpoint may serve both tasks, whichever its index names
        name = name.replace("ImageToVideo", "")
        name = name.replace("Pipeline", "ImageToVideoPipeline") if task == "i2v" else name
    return getattr(diffusers, name, None)


def stock_arguments(pipeline: Any, family: Family, spec: Spec) -> dict[str, Any]:
    known = inspect.signature(pipeline.__call__).parameters
    fields = ("prompt", "negative_prompt", "width", "height", *GUIDANCE_FIELDS)
    values = {
        **{name: getattr(spec, name) for name in fields},
        **dict.fromkeys(FRAME_COUNTS, spec.num_frames),
        **dict.fromkeys(FRAME_RATES, int(spec.fps) if spec.fps == int(spec.fps) else spec.fps),
        "num_inference_steps": spec.steps,
        "image": next(iter(pictures_for(spec)), None),
        **_family_arguments(family, spec),
    }
    if isinstance(family, Klein) and spec.negative_prompt and family.card.guided(spec):
        text = {name: values[name] for name in ("max_sequence_length", "text_encoder_out_layers")}
        with torch.no_grad():  # its call has no negative_prompt
            values["negative_prompt_embeds"] = pipeline.encode_prompt(spec.negative_prompt, **text)[0]
    return {name: value for name, value in values.items() if name in known and value is not None}


def _family_arguments(family: Family, spec: Spec) -> dict[str, Any]:
    """A family's `options` are named after the stock call's parameters."""
    values = dict(getattr(family, "options", {}))
    if isinstance(family, Generic):
        values |= family.arguments
    if isinstance(family, Flux | Klein):
        values["max_sequence_length"] = family.text_length
    if isinstance(family, Klein):
        values["text_encoder_out_layers"] = family.text_layers
    if isinstance(family, Ltx) and on_distilled_schedule(family.options, spec):
        from models.families.ltx.denoise import DISTILLED_TIMESTEPS

        values["timesteps"] = list(DISTILLED_TIMESTEPS)
    if isinstance(family, Ltx2):
        from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

        if on_distilled_schedule(family.options, spec):
            values["sigmas"] = DISTILLED_SIGMA_VALUES
        if not values.get(STG_BLOCKS):  # stock would spend a pass on it that changes nothing
            values |= {"stg_scale": 0.0, "audio_stg_scale": 0.0}
    return values
