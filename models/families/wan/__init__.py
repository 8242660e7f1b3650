"""Wan 2.1 and 2.2: text and image to video, with one expert or two."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from models.card import Card, divisors
from models.checkpoint import INDEX, Checkpoint
from models.errors import Refused, SetupError
from models.families import check_options
from models.families.protocol import DenoiseStage, Family, TextStage, VaeStage
from models.grid import Grid, Range, multiples
from models.scheduler_names import FLOW_SCHEDULERS, choices, own_shift
from models.spec import Spec

if TYPE_CHECKING:
    from models.loading import Loader

PIPELINES = ("WanPipeline", "WanImageToVideoPipeline")
TEXT_LENGTH = 512


class Wan(Family):
    FLOAT32_COMPONENTS = ("vae", "image_encoder")

    def review(self, spec: Spec) -> list[str]:
        if (spec.guidance_scale_2 or 0) > 1 and not self.card.guided(spec):
            raise Refused(
                "guidance_scale_2 has no effect unless guidance_scale is above 1", "guidance_scale_2"
            )
        return []

    def decode_parts(self, spec: Spec) -> int:
        return spec.width // self.card.grid.width.step

    def load_text(self, loader: Loader) -> TextStage:
        from models.families.wan.text import WanText

        return WanText(loader)

    def load_denoiser(self, loader: Loader) -> DenoiseStage:
        from models.families.wan.denoise import WanDenoiser

        return WanDenoiser(loader)

    def load_vae(self, loader: Loader) -> VaeStage:
        from models.families.wan.vae import WanVae

        return WanVae(loader)


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    check_options("wan", options)
    return Wan(checkpoint, read_card(checkpoint))


def read_card(checkpoint: Checkpoint) -> Card:
    index, vae = checkpoint.json(INDEX), checkpoint.config("vae")
    dit, scheduler = checkpoint.config("transformer"), checkpoint.config("scheduler")
    if dit.get("_class_name") != "WanTransformer3DModel":
        raise SetupError(f"the wan family needs a WanTransformer3DModel, not {dit.get('_class_name')}")
    if dit.get("pos_embed_seq_len"):
        raise SetupError("Wan's first-and-last-frame models need two pictures; use an I2V or T2V checkpoint")
    two_experts = index.get("boundary_ratio") is not None
    if index.get("expand_timesteps"):
        tasks: tuple[str, ...] = ("t2v", "i2v")
    else:
        tasks = ("i2v",) if dit["in_channels"] > vae["z_dim"] else ("t2v",)

    # Wan 2.1's files predate these two keys.
    space, time = vae.get("scale_factor_spatial") or 8, vae.get("scale_factor_temporal") or 4
    _, patch_height, patch_width = dit["patch_size"]
    positions = dit.get("rope_max_seq_len", 1024)
    grid = Grid(
        multiples(space * patch_width, min(4096, space * patch_width * positions)),
        multiples(space * patch_height, min(4096, space * patch_height * positions)),
        Range(1, time, min(1025, time * (positions - 1) + 1)),
    )
    shift = own_shift(scheduler)
    defaults = _recommended(tasks, two_experts, dit, shift)
    for name in ("width", "height", "num_frames"):  # a fine-tune may have a grid of its own
        defaults[name] = getattr(grid, name).neighbours(defaults[name])[0]
    settings = {"guidance_scale"}
    if two_experts:
        settings.add("guidance_scale_2")
    if shift is not None:
        settings.add("flow_shift")
        defaults["flow_shift"] = shift
    return Card(
        family="wan",
        tasks=tasks,
        grid=grid,
        defaults=defaults,
        settings=frozenset(settings),
        schedulers=choices(scheduler, FLOW_SCHEDULERS),
        sequence_degrees=divisors(dit["num_attention_heads"]),
        decode_axis="width",
        compiles=True,
    )


def _recommended(
    tasks: tuple[str, ...], two_experts: bool, dit: Mapping[str, Any], shift: float | None
) -> dict[str, Any]:
    """The settings on each released form's model card."""
    base = {"width": 832, "height": 480, "num_frames": 81, "fps": 16, "steps": 50, "guidance_scale": 5.0}
    hd = {"width": 1280, "height": 720}
    if len(tasks) == 2:
        return base | {"width": 1280, "height": 704, "num_frames": 121, "fps": 24}
    if two_experts and tasks == ("t2v",):
        return base | hd | {"steps": 40, "guidance_scale": 4.0, "guidance_scale_2": 3.0}
    if two_experts:
        return base | {"steps": 40, "guidance_scale": 3.5}
    # The 14B checkpoints for 720p differ from those for 480p in their shift.
    return base | hd if dit["num_layers"] >= 40 and (shift or 0) >= 5 else base
