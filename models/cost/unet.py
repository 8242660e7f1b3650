"""Counts a UNet's forward pass. A layer's name tells its resolution, which halves at each level."""

import math

from models.cost.transformers import Tokens
from models.cost.work import Branch
from models.memory.components import Component


def unet(model: Component, tokens: Tokens) -> Branch:
    """Here a token is one latent pixel."""
    lowest, linear, attention, layers = len(model.config["block_out_channels"]) - 1, 0, 0, 0
    for name, tensor in model.tensors.items():
        if len(tensor.shape) < 2 or "emb" in name:  # the embeddings' layers read a single row
            continue
        pixels, layers = tokens.video // 4 ** _level(name, lowest), layers + 1
        rows = tokens.text if name.endswith(("attn2.to_k.weight", "attn2.to_v.weight")) else pixels
        linear += 2 * math.prod(tensor.shape) * rows
        if name.endswith("to_k.weight"):
            attention += 4 * pixels * rows * tensor.shape[0]
    return Branch(linear, attention, layers, output_values=tokens.video * tokens.channels)


def _level(name: str, lowest: int) -> int:
    """How many times the sides of this layer's output have been halved."""
    part, index, *_ = name.split(".")
    if part == "down_blocks":
        return int(index) + ("downsamplers" in name)
    if part == "up_blocks":
        return lowest - int(index) - ("upsamplers" in name)
    return lowest if part == "mid_block" else 0
