"""CogVideoX 1.0 and 1.5: video from text or another video, or from an image, by checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from models.errors import SetupError
from models.families.common.options import boolean, integer, read_options
from models.families.common.video_to_video import check_strength
from models.families.protocol import DenoiseStage, Family, TextStage, VaeStage
from models.loading.checkpoint import Checkpoint
from models.spec import Spec
from models.spec.card import Card, divisors
from models.spec.grid import Grid, Range, multiples
from models.spec.scheduler_names import scheduler_choices

if TYPE_CHECKING:
    from models.loading.loader import Loader

PIPELINES = ("CogVideoXPipeline", "CogVideoXImageToVideoPipeline", "CogVideoXVideoToVideoPipeline")
SCHEDULERS = ("CogVideoXDDIMScheduler", "CogVideoXDPMScheduler")
TEXT_LENGTH = 226


@dataclass
class CogVideoX(Family):
    options: Mapping[str, Any]
    pausable = pausable_decode = True

    def review(self, spec: Spec) -> list[str]:
        if spec.task == "v2v":
            check_strength(spec)
        step = 2 * self.card.grid.num_frames.step
        if (spec.num_frames - 1) % step:
            return [f"CogVideoX was trained on {step}k+1 frames; {spec.num_frames} may look worse"]
        return []

    def load_text(self, loader: Loader) -> TextStage:
        from models.families.common.text import PaddedT5

        return PaddedT5(loader, self.options["max_sequence_length"])

    def load_denoiser(self, loader: Loader) -> DenoiseStage:
        from models.families.cogvideox.denoise import CogVideoXDenoiser

        loader.effective["options"] = dict(self.options)
        return CogVideoXDenoiser(loader, self.options["use_dynamic_cfg"])

    def load_vae(self, loader: Loader) -> VaeStage:
        from models.families.cogvideox.vae import CogVideoXVae

        return CogVideoXVae(loader)


def open_family(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Family:
    dit, vae = checkpoint.config("transformer"), checkpoint.config("vae")
    if dit.get("_class_name") != "CogVideoXTransformer3DModel":
        raise SetupError(
            f"the cogvideox family needs a CogVideoXTransformer3DModel, not {dit.get('_class_name')}"
        )
    tasks = {1: ("t2v", "v2v"), 2: ("i2v",)}.get(dit["in_channels"] / vae["latent_channels"])
    if tasks is None:
        raise SetupError("this CogVideoX takes a mask or a control video; use a T2V or I2V checkpoint")
    rotary = dit.get("use_rotary_positional_embeddings")
    length = integer(TEXT_LENGTH, 2, 4096)
    if not rotary or dit.get("use_learned_positional_embeddings"):  # a table of positions fixes the length
        fixed = dit["max_text_seq_length"]
        length = integer(fixed, fixed, fixed)
    table = {"use_dynamic_cfg": boolean(False), "max_sequence_length": length}

    time, space = strides(vae)
    grid = Grid(_side(dit, "sample_width", space), _side(dit, "sample_height", space), Range(1, time, 1025))
    if dit.get("patch_size_t"):  # 1.5, whose sample size is a limit and not the size it was trained at
        width, height, frames, fps = 1360, 768, 81, 16
    else:
        width, height = dit["sample_width"] * space, dit["sample_height"] * space
        frames, fps = dit["sample_frames"], 8
    size = grid.nearest(width=width, height=height, num_frames=frames)
    card = Card(
        family="cogvideox",
        tasks=tasks,
        grid=grid,
        defaults={**size, "fps": fps, "steps": 50, "guidance_scale": 6.0},
        schedulers=scheduler_choices(checkpoint.config("scheduler"), SCHEDULERS),
        compiles=True,
        onednn_attention=True,
        sequence_degrees=divisors(dit["num_attention_heads"]),
        dtype="bf16" if rotary else "fp16",  # the 2B model was trained in float16
    )
    return CogVideoX(checkpoint, card, read_options("cogvideox", options, table))


def strides(vae: Mapping[str, Any]) -> tuple[int, int]:
    """The VAE's temporal and spatial compression ratios."""
    return int(vae["temporal_compression_ratio"]), 2 ** (len(vae["block_out_channels"]) - 1)


def _side(dit: Mapping[str, Any], key: str, space: int) -> Range:
    step, sample = space * dit["patch_size"], space * dit[key]
    if dit.get("use_learned_positional_embeddings"):
        return Range(sample, step, sample)
    sliced = dit.get("patch_size_t") and dit.get("use_rotary_positional_embeddings")
    return multiples(step, sample) if sliced else multiples(step)  # 1.5's rotary table ends at that size
