"""Takes apart the name of a LoRA's tensor: the model it is for, the layer, and the role that it plays."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from models.errors import BadLora

DENOISER = "denoiser"
T5 = "t5"  # the checkpoint's last text encoder, whatever its number
TEXT_PARTS = ("text_", "connectors", T5)

# The first that matches is removed. A key with none of these prefixes is for the denoiser.
_PREFIXES = {
    r"lora_te2_|text_encoder_2\.|text_encoders\.clip_g\.transformer\.": "text_encoder_2",
    r"lora_te3_|text_encoder_3\.|text_encoders\.(um)?t5xxl\.transformer\.": T5,
    r"lora_te1?_|text_encoder\.|text_encoders\.\w+\.transformer\.|(?=text_model\.)": "text_encoder",
    r"connectors\.|text_embedding_projection\.|diffusion_model\.(?=\w+_embeddings_connector)": "connectors",
    r"text_conditioner\.|diffusion_model\.llm_adapter\.": "text_conditioner",
    r"transformer_2\.": "transformer_2",
    r"unet\.": "unet",
    r"lora_unet_+|lora_transformer_|lycoris_": DENOISER,
    r"((model\.)?diffusion_model|transformer|(pipe\.)?dit)\.": DENOISER,
}
# Added by PEFT and by torch.compile around the model that was trained.
_WRAPPERS = re.compile(r"(?<![^.])(base_model\.model|_orig_mod)\.")
_ADAPTER = r"(\.(?!weight|bias)\w+)?"  # PEFT may keep the adapter's name, usually "default"
_SUFFIXES = {
    rf"\.lora_A{_ADAPTER}(\.weight)?|(\.lora_|[._]lora\.|\.lora_linear_layer\.|\.)down\.weight": "down",
    rf"\.lora_B{_ADAPTER}(\.weight)?|(\.lora_|[._]lora\.|\.lora_linear_layer\.|\.)up\.weight": "up",
    rf"\.lora_B{_ADAPTER}\.bias|\.lora_up\.bias": "up_bias",
    r"\.lora_mid\.weight": "mid",
    rf"\.lora_embedding_A{_ADAPTER}": "embedding_down",
    rf"\.lora_embedding_B{_ADAPTER}": "embedding_up",
    r"\.(lora_)?alpha": "alpha",
    r"\.diff|\.w_norm": "diff",
    r"\.diff_b|\.b_norm": "diff_b",
    r"\.diff_m": "diff_m",
    r"\.dora_scale": "dora_scale",
    rf"\.lora_magnitude_vector{_ADAPTER}(\.weight)?": "magnitude",
    r"\.(hada_w[12]_[ab]|hada_t[12]|lokr_w[12](_[ab])?|lokr_t2)": None,  # the suffix is the role
}
_PARTS = [(re.compile(pattern), part) for pattern, part in _PREFIXES.items()]
_ROLES = [(re.compile(f"(?:{pattern})$"), role) for pattern, role in _SUFFIXES.items()]


class Key(NamedTuple):
    part: str  # DENOISER, T5, or a component's name
    layer: str  # as the file spells it
    role: str

    @property
    def is_text(self) -> bool:
        return self.part.startswith(TEXT_PARTS)


def parse_keys(names: Iterable[str]) -> dict[str, Key]:
    """Refuses a file that has any tensor of an unknown kind."""
    keys, unknown = {}, []
    for name in names:
        if key := parse_key(name):
            keys[name] = key
        else:
            unknown.append(name)
    if not keys:
        raise BadLora(f"it holds no LoRA tensors{f', only {some_of(unknown)}' if unknown else ''}")
    if unknown:
        raise BadLora(f"it has tensors that are no part of a LoRA, DoRA, LoHa or LoKr: {some_of(unknown)}")
    return keys


def parse_key(name: str) -> Key | None:
    part, rest = split_part(name)
    for suffix, role in _ROLES:
        if found := suffix.search(rest):
            return Key(part, rest[: found.start()], role or found[0][1:])
    return None


def split_part(name: str) -> tuple[str, str]:
    name = _WRAPPERS.sub("", name)
    for prefix, part in _PARTS:
        if found := prefix.match(name):
            return part, name[found.end() :]
    return DENOISER, name


def some_of(names: Iterable[str], shown: int = 5) -> str:
    """The first few names, for a message."""
    ordered = sorted(names)
    more = f" and {len(ordered) - shown} more" if len(ordered) > shown else ""
    return ", ".join(name[:200] for name in ordered[:shown]) + more
