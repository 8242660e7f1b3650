"""What LTX-Video and LTX-2 both read from their config files. It does not import torch."""

from collections.abc import Mapping
from typing import Any

from models.errors import SetupError
from models.families.common.configs import name_contains
from models.families.common.options import Option, number
from models.loading.checkpoint import Checkpoint
from models.spec import Spec
from models.spec.grid import Grid, Range, multiples

DISTILLED_STEPS = 8


def strides(vae: Mapping[str, Any]) -> tuple[int, int]:
    """The VAE's temporal and spatial compression ratios. For older configs, they come from its blocks."""
    scaling = vae["spatio_temporal_scaling"]
    halvings = scaling * (len(vae["layers_per_block"]) - 1) if isinstance(scaling, bool) else sum(scaling)
    return (
        vae.get("temporal_compression_ratio") or vae["patch_size_t"] * 2**halvings,
        vae.get("spatial_compression_ratio") or vae["patch_size"] * 2**halvings,
    )


def read_grid(checkpoint: Checkpoint, family: str, transformer: str) -> Grid:
    dit = checkpoint.config("transformer")
    if dit.get("_class_name") != transformer:
        raise SetupError(f"the {family} family needs an {transformer}, not {dit.get('_class_name')}")
    if (dit.get("patch_size", 1), dit.get("patch_size_t", 1)) != (1, 1):
        raise SetupError(f"the {family} family needs a transformer whose patch sizes are 1")
    time, space = strides(checkpoint.config("vae"))
    return Grid(multiples(space), multiples(space), Range(1, time, 1025))


def is_distilled(checkpoint: Checkpoint, options: Mapping[str, Any], marked: bool = False) -> bool:
    """Most distilled checkpoints have their parent's config files, so only the name tells."""
    return bool(options.get("distilled", marked or name_contains(checkpoint, "distilled")))


def without_size_shift(scheduler: Mapping[str, Any]) -> dict[str, Any]:
    """The scheduler config without dynamic shifting, which LTXConditionPipeline does not use."""
    older = scheduler.get("use_dynamic_shifting")
    return {**scheduler, **({"use_dynamic_shifting": False, "shift_terminal": None} if older else {})}


def decode_options(checkpoint: Checkpoint, timestep: float, noise: float | None) -> dict[str, Option]:
    """The options of a timestep-conditioned VAE, which takes the last denoising step itself."""
    if not checkpoint.config("vae").get("timestep_conditioning"):
        return {}
    return {
        "decode_timestep": number(timestep, high=1),
        "decode_noise_scale": number(noise, high=1),
    }


def on_distilled_schedule(options: Mapping[str, Any], spec: Spec) -> bool:
    return options["distilled"] and spec.steps == DISTILLED_STEPS


def schedule_warnings(options: Mapping[str, Any], spec: Spec) -> list[str]:
    if not options["distilled"] or spec.timesteps or spec.sigmas or on_distilled_schedule(options, spec):
        return []
    return [f"this model was distilled for {DISTILLED_STEPS} steps; {spec.steps} use the ordinary schedule"]
