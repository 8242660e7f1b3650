"""Finds the rule that counts a family's denoising step."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from models.cost import transformers
from models.cost.magi2 import magi2
from models.cost.transformers import Tokens
from models.cost.unet import unet
from models.cost.work import Branch, CannotCount, Step
from models.families.ltx2 import STG_BLOCKS, Ltx2
from models.families.magi2 import Magi2
from models.families.protocol import Family
from models.families.sd import StableDiffusion
from models.loading.options import LoadOptions
from models.loading.weight_sizes import FLOAT_BYTES
from models.memory.components import Component
from models.memory.estimate import read_denoiser
from models.spec import Spec

_RULES: dict[str, Callable[[Component, Tokens], Branch]] = {
    "CogVideoXTransformer3DModel": transformers.joint,
    "Flux2Transformer2DModel": transformers.joint,
    "FluxTransformer2DModel": transformers.joint,
    "LTX2VideoTransformer3DModel": transformers.ltx2,
    "LTXVideoTransformer3DModel": transformers.cross,
    "SD3Transformer2DModel": transformers.joint,
    "UNet2DConditionModel": unet,
    "WanTransformer3DModel": transformers.wan,
    "WanVACETransformer3DModel": transformers.wan,
}
_CLIP_TOKENS = 77
_SOUND_COMPRESSION = 4  # of LTX-2's mel frames; a copy of diffusers' value, whose module imports torch


def count_step(family: Family, options: LoadOptions, spec: Spec) -> Step:
    """The work of one step of a model's default task, with the longest prompt. Raises `CannotCount`."""
    itemsize, branches = FLOAT_BYTES[options.dtype], 2 if family.card.guided(spec) else 1
    if isinstance(family, Magi2):
        return Step((magi2(family.config, spec),) * branches, itemsize, branches, packed=True)
    if spec.two_stage:
        raise CannotCount("two_stage has steps of two sizes; take it out of defaults")
    if (found := read_denoiser(family, options)) is None:
        raise CannotCount("its config files do not give the shapes of a transformer or a UNet")
    model, activations, text = found
    if "block_out_channels" in model.config and model.class_name not in _RULES:
        raise CannotCount(f"there is no rule for a {model.class_name}")
    rule = _RULES.get(model.class_name, transformers.general)
    if isinstance(family, StableDiffusion):
        text = _CLIP_TOKENS
    elif model.class_name == "SD3Transformer2DModel":  # it reads CLIP's tokens and then T5's
        text += _CLIP_TOKENS
    tokens = Tokens(activations.tokens(spec) + activations.picture_tokens(spec), text, activations.channels)
    if rule is transformers.ltx2:
        tokens = replace(tokens, audio=_sound_tokens(family.checkpoint.config("audio_vae"), spec))
    usual = (rule(model, tokens),) * activations.branches_on_rank(spec)
    extra = _ltx2_guidance(family, model, tokens) if isinstance(family, Ltx2) else ()
    batched = len(usual) if activations.tokens(spec) <= activations.max_tokens_to_batch_cfg else 1
    return Step((*usual, *extra), itemsize, batched, rough=model.class_name not in _RULES)


def _sound_tokens(vae: dict[str, Any], spec: Spec) -> int:
    per_second = vae["sample_rate"] / vae["mel_hop_length"] / _SOUND_COMPRESSION
    return max(1, round(spec.num_frames / spec.fps * per_second))


def _ltx2_guidance(family: Ltx2, model: Component, tokens: Tokens) -> list[Branch]:
    """Its further branches. The perturbed one counts in full, though it skips attention in a block or two."""
    options, sides = family.options, ("", "audio_")
    perturbed = bool(options.get(STG_BLOCKS)) and any(options[f"{side}stg_scale"] for side in sides)
    isolated = any(options[f"{side}modality_scale"] > 1 for side in sides)
    kinds = [False] * perturbed + [True] * isolated
    return [transformers.ltx2(model, tokens, isolated=kind) for kind in kinds]
