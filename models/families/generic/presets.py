"""Defaults for released models whose authors recommend other values than their pipeline's own."""

from collections.abc import Mapping
from typing import Any

from models.families.common.configs import name_contains
from models.families.generic.pipeline_table import base_of
from models.loading.checkpoint import Checkpoint
from models.spec.scheduler_names import read_scheduler_config

SD3, Z_IMAGE = "StableDiffusion3Pipeline", "ZImagePipeline"
# Without a negative prompt, their pipelines turn guidance off.
QWEN_EDITS: Mapping[str, Mapping[str, Any]] = {
    "QwenImageEditPipeline": {"negative_prompt": " "},
    "QwenImageEditPlusPipeline": {"steps": 40, "negative_prompt": " "},
}
TURBO = {SD3: {"steps": 4, "guidance_scale": 0.0}, Z_IMAGE: {"steps": 8, "guidance_scale": 0.0}}


def looks_turbo(checkpoint: Checkpoint, pipeline: str) -> bool:
    """Z-Image-Turbo's shift is 3 and its parent's is 6. SD 3.5's turbo has its parent's config files."""
    shift = read_scheduler_config(checkpoint).get("shift") if pipeline == Z_IMAGE else None
    return shift == 3 or name_contains(checkpoint, "turbo")


def recommended(
    checkpoint: Checkpoint, pipeline: str, denoiser: Mapping[str, Any], turbo: bool
) -> dict[str, Any]:
    if pipeline in QWEN_EDITS:
        return dict(QWEN_EDITS[pipeline])
    if pipeline == "FluxControlPipeline":  # Depth and Canny have the same config files
        depth = name_contains(checkpoint, "depth")
        return {"steps": 30, "guidance_scale": 10.0} if depth else {"steps": 50, "guidance_scale": 30.0}
    if pipeline == "HunyuanVideoImageToVideoPipeline":
        return {"guidance_scale": 6.0, "fps": 24}
    pipeline = base_of(pipeline)
    if turbo:
        return dict(TURBO[pipeline])
    if pipeline == SD3 and denoiser.get("dual_attention_layers"):  # 3.5 medium
        return {"steps": 40, "guidance_scale": 4.5}
    if pipeline == SD3 and denoiser.get("qk_norm"):  # 3.5 large
        return {"steps": 28, "guidance_scale": 3.5}
    if pipeline == "QwenImagePipeline":  # without a negative prompt the pipeline turns guidance off
        return {"width": 1328, "height": 1328, "negative_prompt": " "}
    if pipeline == "HunyuanVideo15Pipeline":  # 16:9 at the area of a square whose side is target_size
        side = denoiser.get("target_size", 640)
        return {"width": side * 4 / 3, "height": side * 3 / 4, "fps": 24}
    if pipeline == "HunyuanVideoPipeline":
        return {"fps": 24}
    return {}
