"""Estimates MAGI-2's memory. Its checkpoint has no model_index.json, so the general rules do not apply."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from models.families.magi2 import Magi2
from models.families.magi2 import config as files
from models.families.magi2.arch import TransformerConfig
from models.families.magi2.constants import LATENT_MEAN
from models.loading.options import LoadOptions
from models.loading.weight_sizes import FLOAT_BYTES
from models.memory.components import read_config
from models.memory.denoisers import DenoiserActivations
from models.memory.estimate import PeakOfParts
from models.memory.stage import BlockSize, ModuleSize, StageMemory
from models.memory.text_encoders import TextActivations
from models.memory.vaes import FLOAT32, VaeActivations
from models.spec import Spec

# The released model's dimensions, so that planning needs no download. The text encoder is Qwen3.5-27B.
RELEASED_TEXT = {
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
RELEASED_VIDEO: dict[str, Any] = {
    "decoder_block_out_channels": [64, 128, 256, 512],
    "decoder_layers_per_block": [2, 2, 2, 3, 3],
    "decoder_spatio_temporal_scaling": [False, True, True, True],
    "decoder_spatio_only": [False, True, False, False],
}
_SOUND_DECODER_BYTES, _PICTURE_ENCODER_BYTES = 79 * 10**6 * FLOAT32, 150 * 10**6 * FLOAT32
_UNUSED_TEXT_LAYERS = 2
# Hidden activations that the experts process at a time on a GPU; a copy of the value in moe.py.
_EXPERT_BLOCK = 2**28


@dataclass(frozen=True)
class ExpertActivations:
    """The peak while a rank's experts run. They process the tokens of all ranks, one head at a time."""

    outside_experts: DenoiserActivations
    arch: TransformerConfig
    itemsize: int

    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        outside_experts, arch, itemsize = self.outside_experts, self.arch, self.itemsize
        slots = (
            outside_experts.branches_on_rank(spec)
            * (outside_experts.tokens(spec) + outside_experts.joint_tokens)
            * arch.top_k
        )
        hidden = min(slots * arch.expert_size, _EXPERT_BLOCK) * (_swiglu_bytes(itemsize) + itemsize)
        # The expert outputs of this head and the previous one.
        expert_outputs = 2 * slots * arch.hidden_size // arch.moe_heads * itemsize
        return outside_experts(spec, batch, tiled) + hidden + expert_outputs


def magi2_memory(family: Magi2, stage: str, options: LoadOptions, cfg: int, sequence: int) -> StageMemory:
    itemsize = FLOAT_BYTES[options.dtype]
    if stage == "text_encoder":
        return _text(family, itemsize)
    if stage == "denoiser":
        return _denoiser(family, itemsize, cfg, sequence)
    return _vae(family, FLOAT_BYTES[options.vae_dtype or options.dtype])


def _text(family: Magi2, itemsize: int) -> StageMemory:
    own = None if files.is_release(family.checkpoint) else read_config(family.checkpoint, files.TEXT_ENCODER)
    config: dict[str, Any] = RELEASED_TEXT | ((own or {}).get("text_config") or own or {})
    width, inner, count = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    full = (3 * config["num_attention_heads"] + 2 * config["num_key_value_heads"]) * config["head_dim"]
    mixer = {"linear_attention": 2 * keys + 3 * values, "full_attention": full}
    kinds = config.get("layer_types") or [list(mixer)[layer % 4 == 3] for layer in range(count)]
    layers = [width * (mixer[kind] + 3 * inner) * itemsize for kind in kinds[:-_UNUSED_TEXT_LAYERS]]
    embedding = config["vocab_size"] * width * itemsize
    size = ModuleSize(files.TEXT_ENCODER, embedding + sum(layers), sum(layers), max(layers, default=0), True)
    # The gated delta rule works in float32, on about a dozen tensors as wide as its values.
    working = (4 * width + 2 * keys + 4 * values) * itemsize + 12 * values * FLOAT32
    tokens = family.config.text_length
    return StageMemory((size,), TextActivations(family.card, tokens * width * itemsize, tokens * working))


def _denoiser(family: Magi2, itemsize: int, cfg: int, sequence: int) -> StageMemory:
    config, arch = family.config, family.config.arch

    def layer_size(*, moe: bool, weight_sets: bool) -> BlockSize:
        one = replace(arch, num_layers=1, moe_layers=(0,) * moe, mm_layers=(0,) * weight_sets)
        size, width = one.weight_bytes(sequence, itemsize), arch.hidden_size
        large = size - one.weight_bytes(sequence, 0)
        rows = len(arch.own_moe_heads(sequence, 0)) * arch.experts * moe
        experts = 3 * rows * (width // arch.moe_heads) * arch.expert_size * itemsize
        around_experts = 2 * width**2 * itemsize * moe  # the layers that split and merge the MoE heads
        return BlockSize(size - outside, large - experts, around_experts, experts)

    outside = replace(arch, num_layers=0, moe_layers=(), mm_layers=()).weight_bytes(sequence, itemsize)
    total = arch.weight_bytes(sequence, itemsize)
    layers = tuple(
        layer_size(moe=layer in arch.moe_layers, weight_sets=layer in arch.mm_layers)
        for layer in range(arch.num_layers)
    )
    largest = max(layer.total for layer in layers)
    width = arch.hidden_size
    streams = 2 * arch.width * itemsize  # a layer's input, and the result of its attention
    dense = 2 * width * itemsize + arch.dense_size * _swiglu_bytes(itemsize)
    activations = DenoiserActivations(
        family.card,
        cfg,
        sequence,
        (files.TEMPORAL_COMPRESSION, files.SPATIAL_COMPRESSION),
        arch.video_in_channels,
        per_token=max(streams + dense, arch.width * (itemsize + 2 * FLOAT32)),
        joint_tokens=config.audio_latents + config.text_length,
        text=config.text_length * arch.text_in_channels * itemsize,
        max_tokens_to_batch_cfg=math.inf,
    )
    experts = ExpertActivations(
        replace(activations, per_token=streams + 6 * width * itemsize), arch, itemsize
    )
    size = ModuleSize("transformer", total, total - outside, largest, mapped=True, blocks=layers)
    return StageMemory((size,), PeakOfParts((activations, experts)), activations.state)


def _swiglu_bytes(itemsize: int) -> int:
    """Bytes per hidden activation: the gate, the value, a clamped copy, and three float32 temporaries."""
    return 3 * itemsize + 3 * FLOAT32


def _vae(family: Magi2, itemsize: int) -> StageMemory:
    checkpoint, video = family.checkpoint, RELEASED_VIDEO | dict(family.chunk_sizes)

    def at_most(released: int, name: str) -> int:  # only a part of each file is loaded
        return min(released, files.require(checkpoint, name).stat().st_size) if checkpoint.local else released

    modules = (
        ModuleSize("video_decoder", _decoder_parameters(video) * itemsize),
        ModuleSize("sound_decoder", at_most(_SOUND_DECODER_BYTES, files.AUDIO_WEIGHTS)),
        ModuleSize("picture_encoder", at_most(_PICTURE_ENCODER_BYTES, files.IMAGE_VAE)),
    )
    upsampled = video["decoder_block_out_channels"][1]
    # A decode window is a chunk plus one latent frame on each side. The last feature maps have one position
    # per 2 x 2 pixels. The peak is at the end of the last upsampling, which holds two of them in float32.
    feature_maps = (2 + 2 * FLOAT32 / itemsize) * upsampled / 4
    frames = files.TEMPORAL_COMPRESSION * (max(video["first_chunk_size"], video["step_size"]) + 2)
    return StageMemory(modules, VaeActivations(itemsize, feature_maps, frames=frames, streams=True))


def _decoder_parameters(config: Mapping[str, Any]) -> int:
    keys = ("block_out_channels", "layers_per_block", "spatio_temporal_scaling", "spatio_only")
    widths, layers, up, flat = (config[f"decoder_{key}"][::-1] for key in keys)
    taps = 27
    total = taps * (len(LATENT_MEAN) * widths[0] + 2 * layers[0] * widths[0] ** 2 + 12 * widths[-1])
    for inputs, width, count, grows, spatial in zip(
        [widths[0], *widths], widths, layers[1:], up, flat, strict=False
    ):
        total += 2 * taps * count * width**2
        total += (taps + 1) * inputs * width + taps * width**2 if inputs != width else 0
        total += (9 if spatial else 15) * width**2 if grows else 0
    return total
