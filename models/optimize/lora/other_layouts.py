"""For a model that `layouts` has no table of, borrows diffusers' translation of its layer names."""

from collections.abc import Mapping
from typing import Any

import diffusers
import torch

from models.loading.checkpoint import INDEX, Checkpoint
from models.optimize.lora.patches import Patch
from models.out_of_memory import is_out_of_memory

# The spellings by which diffusers recognises a file that needs translating: a prefix, then down and up.
_SPELLINGS = (
    ("diffusion_model.", "lora_A", "lora_B"),
    ("transformer.", "lora_A", "lora_B"),
    ("lora_unet_", "lora_down", "lora_up"),
)


def in_diffusers_names(
    patches: Mapping[str, Patch], component: str, checkpoint: Checkpoint
) -> dict[str, Patch] | None:
    """None unless all are plain LoRAs, and diffusers translates every one of them."""
    name = checkpoint.json(INDEX).get("_class_name") if checkpoint.file(INDEX) else None
    bases = getattr(diffusers, str(name), object).__mro__
    mixin: Any = next((base for base in bases if base.__name__.endswith("LoraLoaderMixin")), None)
    if mixin is None or not all(p.is_plain and len(p.products[0]) == 2 for p in patches.values()):
        return None
    # diffusers sees no alpha, so it cannot drop one.
    factors = {layer: (p.products[0][0].float() * p.scale, p.products[0][1]) for layer, p in patches.items()}
    outputs = sum(len(up) for up, _ in factors.values())
    for prefix, down_name, up_name in _SPELLINGS:
        state: dict[str, torch.Tensor] = {}
        for layer, (up, down) in factors.items():
            state |= {f"{prefix}{layer}.{up_name}.weight": up, f"{prefix}{layer}.{down_name}.weight": down}
            if up_name == "lora_up":
                state[f"{prefix}{layer}.alpha"] = torch.tensor(float(len(down)))
        try:
            translated = mixin.lora_state_dict(dict(state))
            renamed = _patches(translated, f"{component}.")
        except Exception as error:  # each translation has its own way to reject a name
            if is_out_of_memory(error):
                raise
            continue
        if (
            translated.keys() != state.keys()
            and sum(len(p.products[0][0]) for p in renamed.values()) == outputs
        ):
            return renamed
    return None


def _patches(state: Mapping[str, torch.Tensor], prefix: str) -> dict[str, Patch]:
    layers = [name.removesuffix(".lora_A.weight") for name in state if name.endswith(".lora_A.weight")]
    downs = {layer: state[f"{layer}.lora_A.weight"] for layer in layers}
    return {
        layer.removeprefix(prefix): Patch(((state[f"{layer}.lora_B.weight"].to(down.dtype), down),))
        for layer, down in downs.items()
    }
