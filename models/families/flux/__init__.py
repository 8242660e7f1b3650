"""FLUX.1 dev, schnell, Fill and Kontext."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from models.errors import Refused, SetupError
from models.families.common.configs import ONE_FRAME, require_components, vae_stride
from models.families.common.options import boolean, integer, read_options
from models.families.common.redrawing import require_a_step, with_strengths
from models.families.flux.references import MAX_REFERENCES, Size, kontext_size, whole_tokens
from models.families.protocol import DenoiseStage, Family, TextStage, VaeStage
from models.loading.checkpoint import INDEX, Checkpoint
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
from models.spec.tasks import TASKS

if TYPE_CHECKING:
    from models.loading.loader import Loader

KONTEXT_PIPELINES = ("FluxKontextPipeline", "FluxKontextInpaintPipeline")
PIPELINES = (
    "FluxPipeline",
    "FluxImg2ImgPipeline",
    "FluxInpaintPipeline",
    "FluxFillPipeline",
    *KONTEXT_PIPELINES,
)
OPTIONS = {"max_sequence_length": integer(512, 2, 512)}
EDIT = replace(TASKS["edit"], max_references=MAX_REFERENCES)
SEVERAL_PICTURES = "FLUX.1 Kontext was trained on one picture at a time, so it may ignore or blend the others"


def skipped_steps(spec: Spec) -> int:
    """How many of the first steps `strength` leaves out. The stock pipelines round the rest up."""
    return 0 if spec.strength is None else int(max(spec.steps - spec.steps * spec.strength, 0))


@dataclass
class Flux(Family):
    text_length: int
    embeds_guidance: bool
    fills: bool = False  # the transformer takes the mask and the masked picture as more channels
    auto_resize: bool = True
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
        require_a_step(spec, skipped_steps(spec), "it must be above 0")
        return [SEVERAL_PICTURES] if spec.task == "edit" and len(spec.conditions) > 1 else []

    def check_picture(self, spec: Spec, size: Size) -> None:
        cell = self.card.grid.width.step
        if spec.task == "edit" and min(size) < cell:
            raise Refused(f"a picture to edit needs sides of {cell} pixels or more, not {size[0]}x{size[1]}")

    def reference_size(self, size: Size) -> Size:
        """The size at which the model sees a picture to edit. Its tokens join the result's."""
        cell = self.card.grid.width.step
        return kontext_size(size, cell) if self.auto_resize else whole_tokens(size, cell)

    def load_text(self, loader: Loader) -> TextStage:
        from models.families.flux.text import FluxText

        return FluxText(loader, self.text_length)

    def load_denoiser(self, loader: Loader) -> DenoiseStage:
        from models.families.flux.denoise import FluxDenoiser

        return FluxDenoiser(loader, self.text_length)

    def load_vae(self, loader: Loader) -> VaeStage:
        from models.families.flux.vae import FluxVae

        return FluxVae(loader, self.fills, self.reference_size)


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    # Kontext's transformer has the shapes of dev's, so only the index or the user can tell them apart.
    named = checkpoint.json(INDEX).get("_class_name") in KONTEXT_PIPELINES
    table = OPTIONS | {"kontext": boolean(named), "auto_resize": boolean(True)}
    length, kontext, auto_resize = read_options("flux", options, table).values()
    if "auto_resize" in options and not kontext:
        raise SetupError("options: auto_resize applies only to Kontext; remove it, or set kontext: true")
    parts = "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2", "vae"
    require_components(checkpoint, "flux", *parts, transformer="FluxTransformer2DModel")
    embeds = bool(checkpoint.config("transformer").get("guidance_embeds"))
    preset = {"steps": 28, "guidance_scale": 3.5} if embeds else {"steps": 4, "guidance_scale": 0.0}
    if fills := _fills(checkpoint):
        if kontext:
            raise SetupError(f"options: {checkpoint.source} is a Fill model, not Kontext; set kontext: false")
        preset |= {"steps": 50, "guidance_scale": 30.0} if embeds else {}
        inputs = with_strengths(inpaint=1.0)
    elif kontext:
        inputs = {"edit": replace(EDIT, defaults={"guidance_scale": 2.5} if embeds else {})}
    else:
        inputs = with_strengths(i2i=0.6, inpaint=0.6)
    card = read_card(checkpoint, "flux", preset | {"true_cfg_scale": 1.0}, guided_by=("true_cfg_scale",))
    card = replace(card, tasks=tuple(inputs) if fills else (*card.tasks, *inputs), task_inputs=inputs)
    return Flux(checkpoint, card, length, embeds, fills, auto_resize)


def _fills(checkpoint: Checkpoint) -> bool:
    """Fill's token has the latents, the masked picture's latents, and a mask value for each of its pixels."""
    config = checkpoint.config("transformer")
    taken = config.get("in_channels", 64)
    made = config.get("out_channels") or taken
    if taken not in (made, 2 * made + (2 * vae_stride(checkpoint.config("vae"))) ** 2):
        raise SetupError(
            f"{checkpoint.source} has a transformer of {taken} input channels, which this family cannot "
            "supply; give FLUX.1 dev, schnell, Fill or Kontext"
        )
    return taken != made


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
    degrees = divisors(checkpoint.config("transformer")["num_attention_heads"])
    return Card(
        family=family,
        tasks=("t2v",),
        grid=Grid(side, side),
        defaults=defaults,
        settings=frozenset(settings),
        guided_by=guided_by,
        schedulers=schedulers,
        compiles=True,
        records_graphs=True,
        onednn_attention=True,
        sequence_degrees=degrees,
        tensor_degrees=degrees,
        cfg_degrees=(1, 2) if guided_by else (1,),
        scheduler_config=scheduler,
    )
