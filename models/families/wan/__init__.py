"""Wan 2.1 and 2.2: video from text, pictures or another video, with one expert or two, and VACE."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from models.errors import Refused
from models.families.common.options import boolean, read_options
from models.families.common.video_to_video import check_strength
from models.families.protocol import DenoiseStage, Family, TextStage, VaeStage
from models.families.wan.checks import check_inputs
from models.families.wan.forms import form_of, task_inputs, tasks_of
from models.families.wan.presets import DMD_TIMESTEPS, distilled_from, recommended
from models.loading.checkpoint import INDEX, Checkpoint
from models.spec import Spec
from models.spec.card import Card, divisors
from models.spec.custom_schedules import schedule_settings
from models.spec.grid import Grid, Range, multiples
from models.spec.scheduler_names import FLOW_LCM, FLOW_SCHEDULERS, default_shift, scheduler_choices

if TYPE_CHECKING:
    from models.loading.loader import Loader

DMD_PIPELINE = "WanDMDPipeline"  # FastVideo's, which diffusers does not have
PIPELINES = (
    "WanPipeline",
    "WanImageToVideoPipeline",
    "WanVideoToVideoPipeline",
    "WanVACEPipeline",
    DMD_PIPELINE,
)
TEXT_LENGTH = 512


@dataclass
class Wan(Family):
    distilled: bool = field(default=False, kw_only=True)  # by distribution matching (DMD), as FastWan is
    FLOAT32_COMPONENTS = ("vae", "image_encoder")
    pausable = pausable_decode = True

    def review(self, spec: Spec) -> list[str]:
        check_inputs(self.card, spec)
        if spec.task == "v2v":
            check_strength(spec)
        if (spec.guidance_scale_2 or 0) > 1 and not self.card.guided(spec):
            raise Refused(
                "guidance_scale_2 has no effect unless guidance_scale is above 1", "guidance_scale_2"
            )
        if not self.distilled:
            return []
        if spec.scheduler != FLOW_LCM:
            return ["this model was distilled for the dmd scheduler; others may look worse"]
        if spec.flow_shift is not None:
            raise Refused(
                "flow_shift has no effect on the dmd scheduler; omit it, or send timesteps instead",
                "flow_shift",
            )
        if spec.steps != len(DMD_TIMESTEPS) and not (spec.timesteps or spec.sigmas):
            return [f"this model was distilled for 3 steps; {spec.steps} are spread over the same timesteps"]
        return []

    def decode_parts(self, spec: Spec) -> int:
        return spec.width // self.card.grid.width.step

    def load_text(self, loader: Loader) -> TextStage:
        from models.families.wan.text import WanText

        return WanText(loader)

    def load_denoiser(self, loader: Loader) -> DenoiseStage:
        from models.families.wan.denoise import WanDenoiser

        return WanDenoiser(loader, self.distilled)

    def load_vae(self, loader: Loader) -> VaeStage:
        from models.families.wan.vae import WanVae

        return WanVae(loader)


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    table = {"distilled": boolean(checkpoint.json(INDEX).get("_class_name") == DMD_PIPELINE)}
    distilled = read_options("wan", options, table)["distilled"]
    return Wan(checkpoint, read_card(checkpoint, distilled), distilled=distilled)


def read_card(checkpoint: Checkpoint, distilled: bool = False) -> Card:
    index, vae = checkpoint.json(INDEX), checkpoint.config("vae")
    dit, scheduler = checkpoint.config("transformer"), checkpoint.config("scheduler")
    form, two_experts = form_of(checkpoint), index.get("boundary_ratio") is not None

    # Wan 2.1's files predate these two keys.
    space, time = vae.get("scale_factor_spatial") or 8, vae.get("scale_factor_temporal") or 4
    _, patch_height, patch_width = dit["patch_size"]
    positions = dit.get("rope_max_seq_len", 1024)
    grid = Grid(
        multiples(space * patch_width, min(4096, space * patch_width * positions)),
        multiples(space * patch_height, min(4096, space * patch_height * positions)),
        Range(1, time, min(1025, time * (positions - 1) + 1)),
    )
    shift = default_shift(scheduler)
    defaults = recommended(form, two_experts, dit, shift)
    schedulers = scheduler_choices(scheduler, FLOW_SCHEDULERS)
    if distilled:
        defaults, schedulers = (
            distilled_from(defaults, form),
            scheduler_choices(scheduler, (*FLOW_SCHEDULERS, FLOW_LCM)),
        )
    for name in ("width", "height", "num_frames"):  # a fine-tune may have a grid of its own
        defaults[name] = getattr(grid, name).neighbours(defaults[name])[0]
    settings = {"guidance_scale", *schedule_settings(scheduler, schedulers)}
    if two_experts:
        settings.add("guidance_scale_2")
    if shift is not None:
        settings.add("flow_shift")
    return Card(
        family="wan",
        tasks=tasks_of(form, bool(dit.get("image_dim"))),
        grid=grid,
        defaults=defaults,
        settings=frozenset(settings),
        schedulers=schedulers,
        sequence_degrees=divisors(dit["num_attention_heads"]),
        tensor_degrees=divisors(math.gcd(dit["num_attention_heads"], dit.get("ffn_dim", 13824))),
        decode_axis="width",
        compiles=True,
        onednn_attention=True,
        scheduler_config=scheduler,
        boundary_ratio=index.get("boundary_ratio"),
        task_inputs=task_inputs(form),
    )
