"""Stable Diffusion 1, 2 and XL, with their turbo and latent-consistency forms, from text or a picture."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from models.errors import Refused, SetupError
from models.families.common.configs import ONE_FRAME, name_contains, require_components, vae_stride
from models.families.common.options import boolean, one_of, read_options
from models.families.common.redrawing import require_a_step, with_strengths
from models.families.protocol import DenoiseStage, Family, TextStage, VaeStage
from models.loading.checkpoint import INDEX, Checkpoint
from models.spec import Spec
from models.spec.card import Card
from models.spec.custom_schedules import schedule_settings
from models.spec.grid import Grid, multiples
from models.spec.scheduler_names import installed_scheduler, read_scheduler_config, scheduler_choices

if TYPE_CHECKING:
    from models.loading.loader import Loader

PIPELINES = (
    *(f"StableDiffusion{size}{task}Pipeline" for size in ("", "XL") for task in ("", "Img2Img", "Inpaint")),
    "StableDiffusionInpaintPipelineLegacy",
)
EULERS = ("EulerDiscreteScheduler", "EulerAncestralDiscreteScheduler")
BETAS = ("linear", "scaled_linear", "squaredcos_cap_v2")
SCHEDULERS = (
    *EULERS,
    "DPMSolverMultistepScheduler",
    "UniPCMultistepScheduler",
    "DDIMScheduler",
    "LCMScheduler",
)


def skipped_steps(spec: Spec) -> int:
    """How many of the first steps `strength` leaves out. The stock pipelines round the rest down."""
    return 0 if spec.strength is None else max(spec.steps - int(spec.steps * spec.strength), 0)


def starts_from_noise(spec: Spec) -> bool:
    """At strength 1, "i2i" still starts from a trace of its picture, and "inpaint" does not."""
    return spec.task == "t2v" or (spec.task == "inpaint" and spec.strength in (None, 1))


@dataclass
class StableDiffusion(Family):
    xl: bool
    scheduler: Mapping[str, Any]
    safety_checker: bool
    pausable = pausable_decode = True

    def review(self, spec: Spec) -> list[str]:
        require_a_step(spec, skipped_steps(spec), "strength times steps must be at least 1")
        if spec.timesteps or spec.sigmas:  # the limits below are those of the schedulers' own spacing
            return []
        name = spec.scheduler or self.scheduler["_class_name"]
        if name in ("LCMScheduler", "TCDScheduler"):
            most = self.scheduler.get("original_inference_steps", 50)
        else:  # with more, the schedulers run off their table of noise levels
            most = self.scheduler.get("num_train_timesteps", 1000) - 1
        least = 4 if name == "PNDMScheduler" and not self.scheduler.get("skip_prk_steps") else 1
        if not least <= spec.steps <= most:
            raise Refused(f"steps must be from {least} to {most} with {name}, not {spec.steps}", "steps")
        return []

    def load_text(self, loader: Loader) -> TextStage:
        from models.families.sd.text import SdText, SdxlText

        return SdxlText(loader) if self.xl else SdText(loader)

    def load_denoiser(self, loader: Loader) -> DenoiseStage:
        from models.families.sd.denoise import SdDenoiser

        return SdDenoiser(loader, self.xl, self.scheduler)

    def load_vae(self, loader: Loader) -> VaeStage:
        from models.families.sd.vae import SdVae

        return SdVae(loader, self.xl, self.safety_checker, _sees_mask(self.checkpoint))


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    require_components(checkpoint, "sd", "vae", unet="UNet2DConditionModel")
    unet, vae, scheduler = (
        checkpoint.config("unet"),
        checkpoint.config("vae"),
        read_scheduler_config(checkpoint),
    )
    scheduler["_class_name"] = installed_scheduler(scheduler["_class_name"])
    xl = unet.get("addition_embed_type") == "text_time"
    require_components(
        checkpoint, "sd", *(("text_encoder_2", "tokenizer_2") if xl else ("text_encoder", "tokenizer"))
    )
    sees_mask = _sees_mask(checkpoint)
    if not sees_mask and unet.get("in_channels", 4) != vae.get("latent_channels", 4):
        raise SetupError(
            f"{checkpoint.source} edits or upscales pictures with a UNet of {unet.get('in_channels', 4)} "
            "input channels; give a text-to-image or inpainting checkpoint"
        )
    if not xl:  # the stock pipeline corrects old files in the same way
        scheduler |= {"steps_offset": 1, "clip_sample": False}
    embeds_guidance = unet.get("time_cond_proj_dim") is not None
    table = {
        "turbo": boolean(not embeds_guidance and _looks_turbo(checkpoint, scheduler, unet)),
        "safety_checker": boolean("safety_checker" in checkpoint.components()),
        "prediction_type": one_of(scheduler.get("prediction_type", "epsilon"), "epsilon", "v_prediction"),
    }
    turbo, check, prediction = read_options("sd", options, table).values()
    if "prediction_type" in options:
        scheduler["prediction_type"] = prediction
    if check:
        require_components(checkpoint, "sd", "safety_checker", "feature_extractor")

    if turbo:
        preset = {"steps": 2, "guidance_scale": 0.0}
    elif embeds_guidance:
        preset = {"steps": 4, "guidance_scale": 8.0}
    else:
        preset = {"steps": 50, "guidance_scale": 5.0 if xl and not sees_mask else 7.5}
    stride = vae_stride(vae)
    side = multiples(math.lcm(8, stride))
    cells = unet.get("sample_size") or (128 if xl else 64)
    height, width = (
        side.neighbours(n * stride)[0] for n in (cells if isinstance(cells, list) else [cells] * 2)
    )
    # An EDM model is conditioned on the noise level instead of a timestep, so other schedulers do not fit.
    # Nor do they if they lack the betas that it was trained with.
    fits = (
        not scheduler["_class_name"].startswith("EDM") and scheduler.get("beta_schedule", "linear") in BETAS
    )
    schedulers = scheduler_choices(scheduler, SCHEDULERS if fits else ())
    tasks = _tasks(checkpoint, sees_mask)
    strengths = _strengths(xl, turbo)
    card = Card(
        family="sd",
        tasks=tasks,
        task_inputs=with_strengths(**{task: strengths[task] for task in tasks if task in strengths}),
        grid=Grid(side, side),
        defaults={"width": width, "height": height, **ONE_FRAME, **preset},
        guided_by=() if embeds_guidance else ("guidance_scale",),
        settings=frozenset({"guidance_scale", *schedule_settings(scheduler, schedulers)}),
        schedulers=schedulers,
        compiles=True,
        records_graphs=True,
        onednn_attention=True,
        cfg_degrees=(1,) if embeds_guidance else (1, 2),
        dtype="fp16",
        scheduler_config=scheduler,
    )
    return StableDiffusion(checkpoint, card, xl, scheduler, check)


def is_refiner(checkpoint: Checkpoint) -> bool:
    """SDXL's refiner knows only the low noise levels, and takes an aesthetic score for the target size."""
    return bool(checkpoint.json(INDEX).get("requires_aesthetics_score"))


def _sees_mask(checkpoint: Checkpoint) -> bool:
    """An inpainting UNet takes the latents, the mask, and the latents of the masked picture."""
    channels = checkpoint.config("vae").get("latent_channels", 4)
    return checkpoint.config("unet").get("in_channels", 4) == 2 * channels + 1


def _tasks(checkpoint: Checkpoint, sees_mask: bool) -> tuple[str, ...]:
    if sees_mask:
        return ("inpaint",)
    return ("i2i", "inpaint") if is_refiner(checkpoint) else ("t2v", "i2i", "inpaint")


def _strengths(xl: bool, turbo: bool) -> dict[str, float]:
    if turbo:  # SDXL's defaults would leave none of two steps for "i2i", and one for "inpaint"
        return {"i2i": 0.5, "inpaint": 1.0}
    return {"i2i": 0.3, "inpaint": 0.9999} if xl else {"i2i": 0.8, "inpaint": 1.0}


def _looks_turbo(checkpoint: Checkpoint, scheduler: Mapping[str, Any], unet: Mapping[str, Any]) -> bool:
    """No config marks a turbo model, but they are 512 pixels and use Euler with trailing timesteps."""
    few_steps = (
        scheduler["_class_name"] in EULERS
        and scheduler.get("timestep_spacing") == "trailing"
        and scheduler.get("prediction_type", "epsilon") == "epsilon"
        and unet.get("sample_size") in range(65)
    )
    return few_steps or name_contains(checkpoint, "turbo")
