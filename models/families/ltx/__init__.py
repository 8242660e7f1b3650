"""LTX-Video 0.9.x: video from text, pictures or another video."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from models.families.common.configs import name_contains
from models.families.common.options import boolean, integer, number, read_options
from models.families.ltx.config import (
    decode_options,
    is_distilled,
    read_grid,
    schedule_warnings,
    without_size_shift,
)
from models.families.ltx.tasks import check_overlap, extension_inputs, strength_warnings
from models.families.ltx.upsampler_config import (
    check_two_stages,
    find_upsampler,
    offering_two_stages,
    reported,
    upsampler_options,
)
from models.families.protocol import DenoiseStage, Family, TextStage, VaeStage
from models.loading.checkpoint import INDEX, Checkpoint
from models.spec import Spec
from models.spec.card import Card, divisors
from models.spec.custom_schedules import schedule_settings
from models.spec.scheduler_names import default_shift, scheduler_choices
from models.spec.tasks import TaskInputs

if TYPE_CHECKING:
    from models.loading.loader import Loader

PIPELINES = ("LTXPipeline", "LTXImageToVideoPipeline", "LTXConditionPipeline")
NEGATIVE_PROMPT = "worst quality, inconsistent motion, blurry, jittery, distorted"  # the model card's
# The schedule's first half is all above 97% noise, so the usual 0.8 would keep nothing of the video.
V2V = TaskInputs(("video",), strength=0.4)


@dataclass
class Ltx(Family):
    options: Mapping[str, Any]
    conditioned: bool  # from 0.9.5 on the reference is LTXConditionPipeline, which samples differently
    upsampler: Checkpoint | None = None  # its folder
    pausable = pausable_decode = True

    def review(self, spec: Spec) -> list[str]:
        check_overlap(self.card, spec)
        check_two_stages(self.card, spec)
        return strength_warnings(spec) + schedule_warnings(self.options, spec)

    def load_text(self, loader: Loader) -> TextStage:
        from models.families.common.text import PaddedT5

        return PaddedT5(loader, self.options["max_sequence_length"], masked=self.conditioned)

    def load_denoiser(self, loader: Loader) -> DenoiseStage:
        from models.families.ltx.denoise import LtxDenoiser

        loader.effective["options"] = reported(self.options)
        return LtxDenoiser(loader, self.options, self.conditioned, self.upsampler)

    def load_vae(self, loader: Loader) -> VaeStage:
        from models.families.ltx.vae import LtxVae

        return LtxVae(loader, self.options)


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    grid = read_grid(checkpoint, "ltx", "LTXVideoTransformer3DModel")
    scheduler = checkpoint.config("scheduler")
    conditioned = bool(options.get("condition_pipeline", _is_095_or_later(checkpoint)))
    distilled = is_distilled(checkpoint, options)
    # As in the stock pipeline, decode_noise_scale defaults to decode_timestep when that is set.
    noise_follows = "decode_timestep" in options and not distilled
    table = {
        "distilled": boolean(distilled),
        "condition_pipeline": boolean(conditioned),
        "max_sequence_length": integer(256 if conditioned else 128, 2, 4096),
        "guidance_rescale": number(0.0, high=1),
        **decode_options(checkpoint, 0.05, None if noise_follows else 0.025),
    }
    if conditioned:
        table["image_cond_noise_scale"] = number(0.0 if distilled else 0.15, high=1)
        tone = 0.6 if distilled and name_contains(checkpoint, "0.9.8") else 0.0
        table |= upsampler_options(options, adain=1.0 if distilled else 0.0, tone=tone)
    defaults: dict[str, Any] = grid.nearest(width=704, height=480, num_frames=161) | {"fps": 25}
    if distilled:
        defaults |= {"steps": 8, "guidance_scale": 1.0}
    else:
        defaults |= {"steps": 50, "guidance_scale": 3.0, "negative_prompt": NEGATIVE_PROMPT}
    settings = {"guidance_scale", *schedule_settings(scheduler, scheduler_choices(scheduler, ()))}
    # LTXConditionPipeline gives the model unshifted timesteps, which would not match shifted sigmas.
    if not conditioned and (shift := default_shift(scheduler)) is not None:
        settings.add("flow_shift")
        defaults["flow_shift"] = shift
    card = Card(
        family="ltx",
        tasks=("t2v", "i2v", "keyframes", "v2v", "extend") if conditioned else ("t2v", "i2v"),
        task_inputs={"v2v": V2V, "extend": extension_inputs(grid)} if conditioned else {},
        grid=grid,
        defaults=defaults,
        settings=frozenset(settings),
        schedulers=scheduler_choices(scheduler, ()),
        compiles=True,
        onednn_attention=True,
        sequence_degrees=divisors(checkpoint.config("transformer")["num_attention_heads"]),
        scheduler_config=without_size_shift(scheduler) if conditioned else scheduler,
    )
    chosen = read_options("ltx", options, table)
    upsampler = find_upsampler(checkpoint, chosen, "LTXLatentUpsamplerModel")
    return Ltx(checkpoint, offering_two_stages(card) if upsampler else card, chosen, conditioned, upsampler)


def _is_095_or_later(checkpoint: Checkpoint) -> bool:
    """Some of these were saved as an LTXPipeline, but 0.9.5 introduced its own VAE blocks."""
    new_blocks = "LTXVideo095DownBlock3D" in checkpoint.config("vae").get("down_block_types", ())
    return new_blocks or checkpoint.json(INDEX).get("_class_name") == "LTXConditionPipeline"
