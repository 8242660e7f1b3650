"""FLUX.1 dev and schnell: text to image."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from models.errors import Refused
from models.families.common.configs import ONE_FRAME, require_components, vae_stride
from models.families.common.options import integer, read_options
from models.families.protocol import DenoiseStage, Family, TextStage, VaeStage
from models.loading.checkpoint import Checkpoint
from models.spec import Spec
from models.spec.card import Card, divisors
from models.spec.custom_schedules import schedule_settings
from models.spec.grid import Grid, multiples
from models.spec.scheduler_names import (
    FLOW_SCHEDULERS,
    default_shift,
    read_scheduler_config,
    scheduler_choices,
)

if TYPE_CHECKING:
    from models.loading.loader import Loader

PIPELINES = ("FluxPipeline",)
OPTIONS = {"max_sequence_length": integer(512, 2, 512)}


@dataclass
class Flux(Family):
    text_length: int
    embeds_guidance: bool
    pausable = pausable_decode = True

    def review(self, spec: Spec) -> list[str]:
        if not self.embeds_guidance and (spec.guidance_scale or 0) > 1:
            raise Refused(
                "this model is distilled to run without guidance_scale; omit it, "
                "or send true_cfg_scale with a negative_prompt",
                "guidance_scale",
            )
        if self.card.guided(spec) and spec.negative_prompt is None:
            raise Refused(
                "true_cfg_scale has no effect without a negative_prompt; send one, even an empty one",
                "true_cfg_scale",
            )
        return []

    def load_text(self, loader: Loader) -> TextStage:
        from models.families.flux.text import FluxText

        return FluxText(loader, self.text_length)

    def load_denoiser(self, loader: Loader) -> DenoiseStage:
        from models.families.flux.denoise import FluxDenoiser

        return FluxDenoiser(loader)

    def load_vae(self, loader: Loader) -> VaeStage:
        from models.families.flux.vae import FluxVae

        return FluxVae(loader)


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    length = read_options("flux", options, OPTIONS)["max_sequence_length"]
    parts = "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2", "vae"
    require_components(checkpoint, "flux", *parts, transformer="FluxTransformer2DModel")
    embeds = bool(checkpoint.config("transformer").get("guidance_embeds"))
    preset = {"steps": 28, "guidance_scale": 3.5} if embeds else {"steps": 4, "guidance_scale": 0.0}
    card = read_card(checkpoint, "flux", preset | {"true_cfg_scale": 1.0}, guided_by=("true_cfg_scale",))
    return Flux(checkpoint, card, length, embeds)


def read_card(
    checkpoint: Checkpoint, family: str, preset: Mapping[str, Any], guided_by: tuple[str, ...]
) -> Card:
    """The card of FLUX.1 or FLUX.2. A token is 2 x 2 latent pixels."""
    scheduler = read_scheduler_config(checkpoint)
    stride = vae_stride(checkpoint.config("vae"))
    side, size = multiples(2 * stride), min(128 * stride, 4096)
    defaults = {"width": size, "height": size, **ONE_FRAME, **preset}
    schedulers = scheduler_choices(scheduler, FLOW_SCHEDULERS)
    settings = {"guidance_scale", *guided_by, *schedule_settings(scheduler, schedulers)}
    if (shift := default_shift(scheduler)) is not None:
        settings.add("flow_shift")
        defaults["flow_shift"] = shift
    return Card(
        family=family,
        tasks=("t2v",),
        grid=Grid(side, side),
        defaults=defaults,
        settings=frozenset(settings),
        guided_by=guided_by,
        schedulers=schedulers,
        sequence_degrees=divisors(checkpoint.config("transformer")["num_attention_heads"]),
        cfg_degrees=(1, 2) if guided_by else (1,),
        scheduler_config=scheduler,
    )
