"""Divides a file's tensors into the models that it holds, and gives each scaled weight its scale."""

import math
import re
from dataclasses import replace

from models.errors import SetupError
from models.loading.components.stored import FLOATS, FP8, Stored

Tensors = dict[str, Stored]

# The key prefixes of all-in-one files, by the role of the model under them.
_PREFIXES = {
    # LTX-2 keeps its text connectors among the denoiser's tensors.
    "other": r"(model\.diffusion_model\.)?(video|audio)_embeddings_connector\.|text_embedding_projection\."
    r"|audio_vae\.|vocoder\.|model_ema\.|embedding_manager\.|clip_vision\.",
    # transformer.resblocks are OpenCLIP's layers.
    "denoiser": r"(model\.)?diffusion_model\.|unet\.|transformer(_2)?\.(?!resblocks)",
    "vae": r"first_stage_model\.|vae\.",
    "text": r"text_encoders\.\w+\.(transformer\.)?|text_encoder(_\d)?\."
    r"|(cond_stage_model|conditioner\.embedders\.\d)\.((transformer|model)\.)?",
}
# Other models have modules with these names, so they are prefixes only when a denoiser is wanted.
_DENOISER_PREFIXES = r"(model|net)\."
# Activation scales and format notes serve 8-bit matmuls. Ours run in the model's dtype.
_FP8_NOTES = re.compile(r"(^|\.)(scaled_fp8|scale_input|input_scale|comfy_quant)$")
_SCALE = re.compile(r"(.+)\.(scale_weight|weight_scale)")


def role_of(component: str) -> str:
    if component.startswith(("transformer", "unet")):
        return "denoiser"
    return "text" if component.startswith("text_encoder") else component


def candidates(tensors: Tensors, component: str) -> list[tuple[Tensors, list[str]]]:
    """Each part that could be the component, without its prefix, and the keys that belong to no model."""
    role, parts = role_of(component), dict[tuple[str, str], Tensors]()
    for key, tensor in tensors.items():
        owner, prefix = _owner(key, role)
        parts.setdefault((owner, prefix), {})[key.removeprefix(prefix)] = tensor
    own = {prefix: part for (owner, prefix), part in parts.items() if owner == role}
    if f"{component}." in own:  # of two experts or encoders, the one that has the component's name
        own = {prefix: part for prefix, part in own.items() if prefix in ("", f"{component}.")}
    found = []
    for prefix, part in own.items():
        # A file may hold several text encoders, but only one denoiser and one VAE.
        others = [other for other in own if other != prefix and (role != "text" or not other)]
        strays = [other + key for other in others for key in own[other] if not _FP8_NOTES.search(key)]
        found.append((part, strays))
    return found


def with_scales(tensors: Tensors) -> Tensors:
    """Moves each scale into its weight. One that has no weight stays, and is reported as unused."""
    joined = {key: tensor for key, tensor in tensors.items() if not _FP8_NOTES.search(key)}
    for key, scale in tensors.items():
        if not (match := _SCALE.fullmatch(key)) or not (weight := joined.get(f"{match[1]}.weight")):
            continue
        whole_rows = (
            math.prod(scale.shape) == 1 or scale.shape[:1] == (math.prod(scale.shape),) == weight.shape[:1]
        )
        if weight.kind not in (*FP8, *FLOATS) or scale.kind not in FLOATS or not whole_rows or weight.scale:
            raise SetupError(
                f"{match[1]}.weight is {weight.kind} with {scale.kind} scales of shape {list(scale.shape)} "
                f"({key}), which is not supported; use GGUF, or fp8 with one scale for each tensor or row"
            )
        joined[f"{match[1]}.weight"] = replace(weight, scale=joined.pop(key))
    return joined


def is_scale(key: str) -> bool:
    return bool(_SCALE.fullmatch(key) or _FP8_NOTES.search(key))


def _owner(key: str, wanted: str) -> tuple[str, str]:
    for role, pattern in _PREFIXES.items():
        if match := re.match(pattern, key):
            return role, match[0]
    match = re.match(_DENOISER_PREFIXES, key) if wanted == "denoiser" else None
    return wanted, match[0] if match else ""
