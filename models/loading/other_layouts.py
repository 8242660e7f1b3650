"""Says what to give instead of a folder or repository that is not a diffusers pipeline."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from models.errors import SetupError
from models.loading.checkpoint import INDEX, Checkpoint
from models.loading.components.location import SUFFIXES
from models.loading.listing import list_folder

USE_COMPONENTS = "set source to the model's diffusers repository, and give the file under `components`"
USE_LORAS = "set source to the model that it was trained on, and give this under `loras`"
_WAN = re.compile(r"Wan2\.[12]-(T2V|I2V|TI2V|FLF2V|VACE)-A?[\d.]+B(-\d+P)?$", re.IGNORECASE)
# For a renamed folder: Wan's original config.json gives the task and the transformer's width.
_WAN_BY_CONFIG = {
    ("t2v", 1536): "Wan2.1-T2V-1.3B",
    ("t2v", 5120): "Wan2.1-T2V-14B",
    ("flf2v", 5120): "Wan2.1-FLF2V-14B-720P",
    ("vace", 1536): "Wan2.1-VACE-1.3B",
    ("vace", 5120): "Wan2.1-VACE-14B",
    ("ti2v", 3072): "Wan2.2-TI2V-5B",
}


def original_layout_advice(name: str) -> str | None:
    """For the releases that are known by name to have a diffusers twin."""
    match = _WAN.search(name)
    if match is None:
        return None
    suffix = "diffusers" if match[1].upper() in ("FLF2V", "VACE") else "Diffusers"  # as the hub spells them
    return f"set source to Wan-AI/{match[0]}-{suffix}"


def explain_missing_index(checkpoint: Checkpoint) -> str:
    advice = _advice(checkpoint) or "give a complete checkpoint in the diffusers layout"
    return f"{checkpoint.location} has no {INDEX}; {advice}"


def _advice(checkpoint: Checkpoint) -> str | None:
    names, config = list_folder(checkpoint), {}
    with contextlib.suppress(SetupError):
        config = checkpoint.json("config.json") if "config.json" in names else {}
    wan = _WAN_BY_CONFIG.get((str(config.get("model_type")), config.get("dim", 0)), "")
    by_name = (original_layout_advice(name.split("/snapshots/")[0]) for name in (checkpoint.location, wan))
    if advice := next(filter(None, by_name), None) or _twin_on_hub(checkpoint):
        return f"it is in its authors' own layout, so {advice}"
    if (parent := _parent(checkpoint)) and parent.file(INDEX):
        return (
            f"it is one part of a pipeline, so set source to {parent.location}, or give it under `components`"
        )
    if inner := [name for name in names if "." not in name[-5:] and INDEX in list_folder(checkpoint, name)]:
        return f"set source to one of its subfolders: {', '.join(inner[:10])}"
    files = [name for name in names if name.lower().endswith(SUFFIXES)]
    if "adapter_config.json" in names or (
        files and "lora" in f"{files} {Path(checkpoint.source).name}".lower()
    ):
        return f"it looks like a LoRA, so {USE_LORAS}"
    if "architectures" in config:
        return "it is a transformers model, so give it as `vlm`, or as a text encoder under `components`"
    if not files and not {"split_files", "HighNoise", "diffusion_models"} & set(names):
        return None
    return (
        f"it has single files ({', '.join((files or names)[:5])}). Set source to one that is an all-in-one "
        f"Stable Diffusion or SDXL model. For a denoiser, text encoder or VAE, {USE_COMPONENTS}. "
        "A LoRA goes under `loras`"
    )


def _twin_on_hub(checkpoint: Checkpoint) -> str | None:
    if checkpoint.local or checkpoint.subfolder:
        return None
    twin = Checkpoint(f"{checkpoint.source}-Diffusers")
    return f"set source to {twin.source}" if INDEX in list_folder(twin) else None


def _parent(checkpoint: Checkpoint) -> Checkpoint | None:
    if checkpoint.local:
        return Checkpoint(str(Path(checkpoint.source).parent))
    folder = PurePosixPath(checkpoint.subfolder)
    return replace(checkpoint, subfolder="/".join(folder.parts[:-1])) if folder.parts else None
