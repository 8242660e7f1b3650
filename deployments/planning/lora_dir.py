"""Decides how much memory the LoRAs of a model's `lora_dir` may take."""

import logging
from pathlib import Path

from deployments.settings.model import ModelSettings
from models.errors import SetupError
from models.families.protocol import Family
from models.loading.checkpoint import INDEX
from models.loading.options import LoraDir
from models.memory.stage import GIB

# `auto` is the denoiser's own size within these bounds, so that a small model reserves little.
AUTO_LEAST, AUTO_MOST = GIB // 16, 2 * GIB


def plan_lora_dir(settings: ModelSettings, family: Family) -> LoraDir | None:
    if settings.lora_dir is None:
        return None
    path, checkpoint = Path(settings.lora_dir), family.checkpoint
    if not path.exists():
        logging.getLogger(__name__).warning("lora_dir %s does not exist yet, so it has no LoRAs", path)
    elif not path.is_dir():
        raise SetupError(f"lora_dir: {path} is a file; give its folder, or name the file under loras")
    if settings.lora_dir_gib:
        max_bytes = int(settings.lora_dir_gib * GIB)
    else:
        max_bytes = min(AUTO_MOST, max(AUTO_LEAST, family.weight_bytes("denoiser", 1, "fp32") or AUTO_MOST))
    two_experts = checkpoint.file(INDEX) is not None and "transformer_2" in checkpoint.components()
    return LoraDir(str(path), max_bytes, two_experts)
