"""Chooses the stock pipeline that a model is compared with.

The task decides, not the checkpoint's index: one checkpoint serves several tasks, and an all-in-one
inpainting file has the index of its base model.
"""

from collections.abc import Mapping
from typing import Any

import diffusers

from models.families.cogvideox import CogVideoX
from models.families.flux import Flux
from models.families.flux2 import Klein
from models.families.ltx import Ltx
from models.families.ltx2 import Ltx2
from models.families.protocol import Family
from models.families.sd import StableDiffusion
from models.families.wan import Wan
from models.families.wan.forms import form_of
from models.loading.checkpoint import INDEX

# The middle of a class's name, by task.
_VIDEO = {"t2v": "", "i2v": "ImageToVideo"}
_IMAGE = {"t2v": "", "i2i": "Img2Img", "inpaint": "Inpaint"}


def stock_class(family: Family, task: str) -> Any:
    """The pipeline class. None if diffusers lacks the model, or a plug-in loads its own stages."""
    loaders = family.load_text, family.load_denoiser, family.load_vae
    built_in = all(load.__module__.startswith("models.families.") for load in loaders)
    if not built_in or family.checkpoint.file(INDEX) is None:
        return None
    if isinstance(family, Wan) and family.distilled:  # diffusers has no DMD sampling
        return None
    if (names := _names(family)) is None:
        return getattr(diffusers, str(family.checkpoint.json(INDEX).get("_class_name")), None)
    model, by_task = names
    return getattr(diffusers, f"{model}{by_task[task]}Pipeline", None) if task in by_task else None


def _names(family: Family) -> tuple[str, Mapping[str, str]] | None:
    """The start of the class's name, and its middle by task. None for a pipeline that is served as it is."""
    if isinstance(family, Wan):
        vace = form_of(family.checkpoint) == "vace"
        return "Wan", {"t2v": "VACE"} if vace else _VIDEO | {"flf2v": "ImageToVideo"}
    if isinstance(family, Ltx):
        return "LTX", dict.fromkeys(_VIDEO, "Condition") if family.conditioned else _VIDEO
    if isinstance(family, Ltx2):
        return "LTX2", _VIDEO
    if isinstance(family, CogVideoX):
        return "CogVideoX", _VIDEO
    if isinstance(family, StableDiffusion):
        return "StableDiffusionXL" if family.xl else "StableDiffusion", _IMAGE
    if isinstance(family, Klein):
        return "Flux2Klein", {"t2v": "", "edit": ""}
    if isinstance(family, Flux) and "edit" in family.card.tasks:
        return "FluxKontext", {"t2v": "", "edit": ""}
    if isinstance(family, Flux):
        return "Flux", {"inpaint": "Fill"} if family.fills else _IMAGE
    return None
