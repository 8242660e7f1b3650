"""Translates the original key names of denoisers and VAEs into diffusers' names.

A translation maps one state dict to another. diffusers' converters do the work; the code here covers the
files that they miss. They only rename, split and reorder rows, so `matching` runs them on row numbers.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

State = dict[str, torch.Tensor]
Translation = Callable[[Any, State], State]
NO_ROW = -1  # a row number that stands for nothing in the file
_FLUX_WIDTH = 3072  # diffusers' converter assumes it

# Keys that diffusers' converters leave in their original form.
_LEFT_BY_CONVERTERS = {
    r"^img_emb\.emb_pos$": "condition_embedder.image_embedder.pos_embed",
    r"^((audio_)?prompt_adaln)_single\.": r"\1.",
}
# A VAE's attention layers, as early versions of diffusers saved them.
_OLD_ATTENTION = {
    rf"(attentions\.\d+)\.{old}\.": rf"\1.{new}."
    for old, new in {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}.items()
}
_WAN_RESNET = {
    r"\.residual\.0\.": ".norm1.",
    r"\.residual\.2\.": ".conv1.",
    r"\.residual\.3\.": ".norm2.",
    r"\.residual\.6\.": ".conv2.",
    r"\.shortcut\.": ".conv_shortcut.",
}
_LTX_VAE = {
    r"\.res_blocks\.": ".resnets.",
    r"\.norm3\.norm\.": ".norm3.",
    r"\.last_(time_embedder|scale_shift_table)": r".\1",
    r"^per_channel_statistics\.(mean|std)-of-means$": r"latents_\1",
}


def translations(model: Any) -> Iterator[Translation]:
    """Every naming that a file for this diffusers model may use."""
    yield lambda _, state: renamed(state, _OLD_ATTENTION)
    name = type(model).__name__
    if own := _OWN.get(name):
        yield own
    known = [cls.__name__ for cls in type(model).__mro__ if cls.__name__ in SINGLE_FILE_LOADABLE_CLASSES]
    if known:
        yield partial(_convert, known[0])


def rename(key: str, rules: Mapping[str, Any]) -> str:
    for pattern, replacement in rules.items():
        key = re.sub(pattern, replacement, key)
    return key


def renamed(state: State, rules: Mapping[str, Any]) -> State:
    return {rename(key, rules): rows for key, rows in state.items()}


class _Forgiving(dict[str, torch.Tensor]):
    """Lets a converter finish although a tensor is missing, so that all missing ones can be named."""

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, *(default or [torch.full((7 * _FLUX_WIDTH,), NO_ROW)]))


def _convert(class_name: str, model: Any, state: State) -> State:
    prefix = {"UNet2DConditionModel": "model.diffusion_model.", "AutoencoderKLLTXVideo": "vae."}.get(
        class_name, ""
    )
    converter = SINGLE_FILE_LOADABLE_CLASSES[class_name]["checkpoint_mapping_fn"]
    converted = converter(checkpoint=_Forgiving(renamed(state, {"^": prefix})), config=model.config)
    return renamed(converted, _LEFT_BY_CONVERTERS)


def _flux(model: Any, state: State) -> State:
    """Takes the norm names of newer ComfyUI files, and models narrower than the released one."""
    state = renamed(state, {r"\.(query|key)_norm\.weight$": r".\1_norm.scale"})
    width = model.inner_dim
    for key, rows in state.items():
        if ".linear1." in key and len(rows) == 7 * width and width < _FLUX_WIDTH:
            # Queries, keys, values, and the feed-forward layer's four widths.
            padded = rows.new_full((7, _FLUX_WIDTH), NO_ROW)
            padded[:, :width] = rows.reshape(7, width)
            state[key] = padded.reshape(-1, *rows.shape[1:])
    return _convert("FluxTransformer2DModel", model, state)


def _flux2_vae(model: Any, state: State) -> State:
    state = renamed(state, {r"^(encoder|decoder)\.(?=(post_)?quant_conv)": ""})
    statistics = {key: rows for key, rows in state.items() if key.startswith("bn.")}
    return _convert("AutoencoderKL", model, state) | statistics


def _wan_vae(model: Any, state: State) -> State:
    """diffusers' converter knows only Wan2.1's flat list of layers. Wan2.2 nests them in blocks."""

    def nest(match: re.Match[str]) -> str:
        block, layer = divmod(int(match[1]), model.config.num_res_blocks + 2)
        return f"decoder.upsamples.{block}.upsamples.{layer}."

    sampler = "upsampler" if model.config.get("is_residual") else "upsamplers.0"
    rules = {
        r"^decoder\.upsamples\.(\d+)\.(?!upsamples)": nest,
        r"\.upsamples\.(\d+)\.upsamples\.\d+\.(?=resample|time_conv)": rf".up_blocks.\1.{sampler}.",
        r"\.downsamples\.(\d+)\.downsamples\.\d+\.(?=resample|time_conv)": r".down_blocks.\1.downsampler.",
        r"\.(up|down)samples\.(\d+)\.\1samples\.": r".\1_blocks.\2.resnets.",
    }
    nested = {rename(key, rules): rows for key, rows in state.items()}
    blocks = {key: nested.pop(key) for key in list(nested) if "_blocks." in key}
    return _convert("AutoencoderKLWan", model, nested) | renamed(blocks, _WAN_RESNET)


def _ltx_vae(model: Any, state: State) -> State:
    """The original numbers its layers in running order. That order comes from the model, for any version."""

    def layers(side: str, blocks: str, order: tuple[str, ...]) -> list[str]:
        paths = [
            f"{side}.{blocks}.{i}{end}" for i in range(len(modules[f"{side}.{blocks}"])) for end in order
        ]
        return [path for path in paths if path in modules]

    modules = dict(model.named_modules())
    running_order = {
        "encoder": [
            *layers("encoder", "down_blocks", ("", ".downsamplers.0", ".conv_out")),
            "encoder.mid_block",
        ],
        "decoder": ["decoder.mid_block", *layers("decoder", "up_blocks", (".conv_in", ".upsamplers.0", ""))],
    }

    def place(match: re.Match[str]) -> str:
        return dict(enumerate(running_order[match[1]])).get(int(match[2]), f"{match[0]}.beyond_the_last")

    rules: dict[str, Any] = {r"^(encoder|decoder)\.(?:down|up)_blocks\.(\d+)": place, **_LTX_VAE}
    if any(path.endswith("conv_shortcut.conv") for path in modules):
        rules[r"\.conv_shortcut\.(?!conv)"] = ".conv_shortcut.conv."
    return renamed(state, rules)


_OWN: dict[str, Translation] = {
    "FluxTransformer2DModel": _flux,
    "AutoencoderKLFlux2": _flux2_vae,
    "AutoencoderKLWan": _wan_vae,
    "AutoencoderKLQwenImage": _wan_vae,
    "AutoencoderKLLTXVideo": _ltx_vae,
    "AutoencoderKLLTX2Video": _ltx_vae,
}
