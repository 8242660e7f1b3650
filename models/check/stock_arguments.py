"""Translates a family and a request into a stock diffusers pipeline's scheduler and arguments."""

import functools
import inspect
from typing import Any

import torch

from models.check.inputs import inputs_for
from models.families.flux import Flux
from models.families.flux2 import Klein
from models.families.generic import Generic, media
from models.families.generic.card import FRAME_COUNTS, FRAME_RATES
from models.families.ltx import Ltx
from models.families.ltx.config import on_distilled_schedule, without_size_shift
from models.families.ltx2 import STG_BLOCKS, Ltx2
from models.families.protocol import Family
from models.families.sd import StableDiffusion
from models.families.wan import Wan
from models.sampling.schedulers import custom_schedule, make_scheduler
from models.spec import GUIDANCE_FIELDS, Spec
from models.spec.scheduler_names import default_shift, read_scheduler_config


def set_scheduler(pipeline: Any, family: Family, spec: Spec) -> None:
    """Keeps the checkpoint's scheduler, unless the request or the family changes it."""
    config = own = read_scheduler_config(family.checkpoint)
    if isinstance(family, Ltx) and family.conditioned:
        config = without_size_shift(own)
    if isinstance(family, StableDiffusion) and "prediction_type" in family.scheduler:  # it may be an option
        config = own | {"prediction_type": family.scheduler["prediction_type"]}
    chosen = spec.scheduler not in (None, own["_class_name"]) or spec.flow_shift not in (
        None,
        default_shift(own),
    )
    if chosen or config != own or (spec.steps == 1 and own.get("shift_terminal")):
        pipeline.scheduler = make_scheduler(config, spec)
    schedule, set_timesteps = _schedule(family, spec), pipeline.scheduler.set_timesteps
    if schedule and not _call_takes(pipeline, family, schedule):

        @functools.wraps(set_timesteps)
        def set_schedule(*_: Any, **keywords: Any) -> None:
            set_timesteps(**{key: keywords[key] for key in ("device", "mu") if key in keywords}, **schedule)

        pipeline.scheduler.set_timesteps = set_schedule


def stock_arguments(pipeline: Any, family: Family, spec: Spec) -> dict[str, Any]:
    known = inspect.signature(pipeline.__call__).parameters
    fields = ("prompt", "negative_prompt", "width", "height", *GUIDANCE_FIELDS)
    values = {
        **{name: getattr(spec, name) for name in fields},
        **dict.fromkeys(FRAME_COUNTS, spec.num_frames),
        **dict.fromkeys(FRAME_RATES, int(spec.fps) if spec.fps == int(spec.fps) else spec.fps),
        "num_inference_steps": spec.steps,
        "max_area": spec.width * spec.height,  # Kontext scales the size to this area, even from text
        **_input_arguments(family, spec),
        **_family_arguments(family, spec),
    }
    if _call_takes(pipeline, family, schedule := _schedule(family, spec)):
        values |= {name: list(given) for name, given in schedule.items()}
    if isinstance(family, Klein) and spec.negative_prompt and family.card.guided(spec):
        text = {name: values[name] for name in ("max_sequence_length", "text_encoder_out_layers")}
        with torch.no_grad():  # this pipeline's call has no negative_prompt argument
            values["negative_prompt_embeds"] = pipeline.encode_prompt(spec.negative_prompt, **text)[0]
    return {name: value for name, value in values.items() if name in known and value is not None}


def _input_arguments(family: Family, spec: Spec) -> dict[str, Any]:
    inputs = inputs_for(family.card, spec)
    if isinstance(family, Generic):
        tensors = media.to_tensors(family, spec, inputs)
        return media.to_arguments(family, spec, tensors) | {"strength": family.strength(spec)}
    return {
        "image": inputs.picture("image") or inputs.picture("reference_images"),
        "last_image": inputs.picture("last_image"),
        "mask_image": inputs.picture("mask"),
        "strength": spec.strength,
    }


def _family_arguments(family: Family, spec: Spec) -> dict[str, Any]:
    """A family's `options` are named after the stock call's parameters."""
    values = dict(getattr(family, "options", {}))
    if isinstance(family, Generic):
        values |= family.arguments
    if isinstance(family, Wan) and spec.task == "t2v":  # from text, VACE runs without its control blocks
        values["conditioning_scale"] = 0.0
    if isinstance(family, Flux):
        values["_auto_resize"] = family.auto_resize
    if isinstance(family, Flux | Klein):
        values["max_sequence_length"] = family.text_length
    if isinstance(family, Klein):
        values["text_encoder_out_layers"] = family.text_layers
    # With no STG blocks, stock would still run a pass that changes nothing.
    if isinstance(family, Ltx2) and not values.get(STG_BLOCKS):
        values |= {"stg_scale": 0.0, "audio_stg_scale": 0.0}
    return values


def _schedule(family: Family, spec: Spec) -> dict[str, Any]:
    """The request's `timesteps` or `sigmas`, or those of a distilled LTX. Empty for the default schedule."""
    schedule = custom_schedule(spec)
    if schedule or not (isinstance(family, Ltx | Ltx2) and on_distilled_schedule(family.options, spec)):
        return schedule
    from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

    from models.families.ltx.denoise import DISTILLED_TIMESTEPS

    if isinstance(family, Ltx2):
        return {"sigmas": DISTILLED_SIGMA_VALUES}
    if family.conditioned:
        return {"timesteps": DISTILLED_TIMESTEPS}
    return {"sigmas": [timestep / 1000 for timestep in DISTILLED_TIMESTEPS]}


def _call_takes(pipeline: Any, family: Family, schedule: dict[str, Any]) -> bool:
    # LTXPipeline accepts `timesteps`, but fails if they are given.
    if isinstance(family, Ltx) and not family.conditioned:
        return False
    return set(schedule) <= set(inspect.signature(pipeline.__call__).parameters)
