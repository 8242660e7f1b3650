"""Counts a transformer's forward pass from the shapes and names of its blocks' weights.

A matrix costs two FLOPs a weight for each token that it reads, and attention four for each query, key and
channel. What lies outside the blocks is under 1% of a pass, and is left out.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from models.cost.work import Branch, CannotCount
from models.memory.components import Component, block_of, is_linear

# Modulation layers read the timestep's embedding, which is a single row.
_MODULATION = r"norm|mod|adaLN"
_TEXT_STREAM = r"add_[qkv]_proj|to_add_out|_context|txt_"
_TEXT_KEYS = r"\.attn2\.(to_[kv]|add_)"
# Tensor parallelism sums the outputs of these: the last of an attention or a feed-forward, and modulation.
_ROWWISE = r"to_out|to_add_out|net\.2|linear_out|proj_out|norm"


@dataclass(frozen=True)
class Tokens:
    """The lengths of one branch's sequences."""

    video: int
    text: int
    channels: int  # latent values in a video token
    audio: int = 0


class Blocks:
    """The weight matrices of the blocks that have attention, less those whose names match `without`."""

    def __init__(self, model: Component, without: str = "^vace_") -> None:
        names = [name for name, tensor in model.tensors.items() if is_linear(name, tensor)]
        names = [name for name in names if not re.search(without, name)]
        blocks = {block_of(name) for name in names if re.search(r"attn|attention", name)} - {None}
        if not blocks:
            raise CannotCount(f"{model.class_name} has no blocks with attention layers that it recognises")
        self.count, self.width = len(blocks), model.widths()[0]
        self.heads: int = model.config.get("num_attention_heads") or 1
        self._sizes = {n: math.prod(model.tensors[n].shape) for n in names if block_of(n) in blocks}

    def has(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for name in self._sizes)

    def flops(self, rows: Mapping[str, int]) -> int:
        """`rows` maps patterns to the tokens that such layers read. The first match counts."""
        return sum(2 * size * _rows_of(name, rows) for name, size in self._sizes.items())

    def attention(self, queries: int, keys: int, width: int = 0) -> int:
        return 4 * self.count * queries * keys * (width or self.width)

    def branch(self, tokens: Tokens, attended: int, rows: Mapping[str, int]) -> Branch:
        summed = [_rows_of(name, rows) for name in self._sizes if re.search(_ROWWISE, name)]
        return Branch(
            linear_flops=self.flops(rows),
            attention_flops=self.attention(attended, attended),
            layers=len(self._sizes),
            output_values=tokens.video * tokens.channels,
            tokens=attended,
            width=self.width,
            heads=self.heads,
            attentions=self.count,
            summed_rows=sum(summed),
            sums=len(summed),
        )


def _rows_of(name: str, rows: Mapping[str, int]) -> int:
    return next((count for pattern, count in rows.items() if re.search(pattern, name)), 0)


def joint(model: Component, tokens: Tokens) -> Branch:
    """Text and video attend to each other, as in FLUX. A block may have a set of layers for each."""
    blocks, both = Blocks(model), tokens.video + tokens.text
    rest = tokens.video if blocks.has(_TEXT_STREAM) else both
    return blocks.branch(
        tokens, both, {_MODULATION: 0, _TEXT_STREAM: tokens.text, "^single_": both, "": rest}
    )


def cross(model: Component, tokens: Tokens) -> Branch:
    """The video attends to itself and then to the text, as in LTX-Video."""
    blocks = Blocks(model)
    branch = blocks.branch(tokens, tokens.video, {_MODULATION: 0, _TEXT_KEYS: 0, "": tokens.video})
    return replace(
        branch,
        linear_flops=branch.linear_flops + blocks.attention(tokens.video, tokens.text),
        repeated_flops=blocks.flops({_TEXT_KEYS: tokens.text}),
    )


def general(model: Component, tokens: Tokens) -> Branch:
    has_both = Blocks(model).has(_TEXT_KEYS) and not Blocks(model).has(_TEXT_STREAM)
    return (cross if has_both else joint)(model, tokens)


def wan(model: Component, tokens: Tokens) -> Branch:
    """The keys and values of the text, and of an input picture, are computed once for a request."""
    picture = (model.config.get("pos_embed_seq_len") or 257) if model.config.get("image_dim") else 0
    branch = cross(model, replace(tokens, text=tokens.text + picture))
    # Tensor parallelism also sums the squares for three norms in a block, a single value for each token.
    return replace(branch, repeated_flops=0, sums=branch.sums + 3 * branch.attentions)


def ltx2(model: Component, tokens: Tokens, *, isolated: bool = False) -> Branch:
    """Only the video is split among ranks. In an `isolated` branch, it and the sound ignore each other."""
    blocks = Blocks(model, without="audio_to_video|video_to_audio" if isolated else "^$")
    video, audio, text = tokens.video, tokens.audio, tokens.text
    width = model.config["audio_num_attention_heads"] * model.config["audio_attention_head_dim"]
    read_video = r"audio_to_video_attn\.to_(q|out|gate)|video_to_audio_attn\.to_[kv]"
    text_keys = r"attn2\.to_[kv]"
    branch = blocks.branch(tokens, video, {read_video: video, f"audio|{text_keys}": 0, "": video})
    between = 0 if isolated else 2 * blocks.attention(video, audio, width)
    return replace(
        branch,
        linear_flops=branch.linear_flops + blocks.attention(video, text) + between,
        repeated_flops=blocks.flops({read_video: 0, text_keys: text, "audio": audio})
        + blocks.attention(audio, audio + text, width),
        reverse_attentions=0 if isolated else blocks.count,
        reverse_width=width,
        reverse_tokens=audio,
    )
