"""Runs diffusers' Wan transformer with our own attention processors and hooks.

They add sequence parallelism, and compute the text's keys and values once for a request instead of each step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers import WanTransformer3DModel
from torch.nn.functional import pad

from models.families.wan import TEXT_LENGTH
from models.optimize.attention import Attention
from models.parallel.tokens import TokenSplit

Pair = tuple[torch.Tensor, torch.Tensor]
BIAS_CHANNELS = 8  # two are used, but fused kernels need a head size that is a multiple of 8


class Projected(NamedTuple):
    """One block's cached cross-attention keys and values."""

    text: Pair  # each head has BIAS_CHANNELS more channels
    picture: Pair | None


class Control(NamedTuple):
    """What VACE's control blocks read, and the weight of what they add to the main blocks."""

    latents: torch.Tensor
    scale: float


@dataclass
class Context:
    """What cross-attention reads: text and CLIP image embeddings. It is kept for all of a batch's steps."""

    text: torch.Tensor
    padding: int  # how many of the 512 tokens the last row stands for
    picture: torch.Tensor | None
    projected: dict[torch.nn.Module, Projected] = field(default_factory=dict)

    @classmethod
    def of(cls, texts: Sequence[torch.Tensor], picture: torch.Tensor | None, dtype: torch.dtype) -> "Context":
        """Wan was trained on text padded with zeros to 512 tokens. The last row stands for that padding."""
        rows = min(TEXT_LENGTH, max(len(text) for text in texts) + 1)
        padded = torch.stack([pad(text, (0, 0, 0, rows - len(text))) for text in texts]).to(dtype)
        return cls(padded, TEXT_LENGTH - rows + 1, None if picture is None else picture.to(dtype))


class WanTransformer:
    def __init__(self, model: Any, attention: Attention) -> None:
        self._model = model
        self._attention = attention
        self._context: Context | None = None
        self._split = TokenSplit(attention.axis, 0)
        self._one_item = False
        self._control_blocks: Any = getattr(model, "vace_blocks", ())
        for blocks in filter(None, (model.blocks, self._control_blocks)):
            for block in blocks:
                block.attn1.set_processor(self._self_attention)
                block.attn2.set_processor(self._cross_attention)
                block.register_forward_pre_hook(self._with_projected_text)
            blocks[0].register_forward_pre_hook(self._with_one_branch)
        if self._control_blocks:
            model.forward = partial(_with_or_without_control, model, model.forward)
        if attention.axis.size > 1:
            self._split_tokens()

    def __call__(
        self, latents: torch.Tensor, timestep: torch.Tensor, context: Context, control: Control | None = None
    ) -> torch.Tensor:
        """`timestep` is [batch], or [batch, tokens]. The context has a batch for each guidance branch."""
        tokens = math.prod(latents.shape[2:]) // math.prod(self._model.config.patch_size)
        self._split = TokenSplit(self._attention.axis, tokens)
        if timestep.ndim == 2:
            timestep = self._split.take(timestep)
        self._context, self._one_item = context, len(latents) == 1
        branches = len(context.text) // len(latents)
        latents, timestep = torch.cat([latents] * branches), torch.cat([timestep] * branches)
        # Once the keys and values are cached, the text is unused. One token keeps the shapes valid.
        text = context.text[:, :1] if context.projected else context.text
        extra = {}
        if control is not None:
            extra = {
                "control_hidden_states": torch.cat([control.latents] * branches),
                "control_hidden_states_scale": latents.new_full((len(self._control_blocks),), control.scale),
            }
        try:
            picture = None if context.projected else context.picture
            return self._model(latents, timestep, text, picture, return_dict=False, **extra)[0]
        finally:
            self._context = None

    def _split_tokens(self) -> None:
        model = self._model
        model.rope.register_forward_hook(lambda _, __, out: tuple(map(self._split.take, out)))
        model.blocks[0].register_forward_pre_hook(lambda _, args: (self._split.take(args[0]), *args[1:]))
        model.proj_out.register_forward_hook(lambda _, __, out: self._split.gather(out))
        if self._control_blocks:
            self._control_blocks[0].register_forward_pre_hook(self._take_control_shard)

    def _take_control_shard(self, _block: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Only the first control block reads the video's tokens; the others get its output."""
        video, text, control, *rest = args
        return self._split.take(video), text, self._split.take(control), *rest

    def _with_projected_text(self, block: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Replaces the block's text argument with its keys and values, which are computed only once."""
        context, attn = self._context, block.attn2
        assert context is not None
        if block not in context.projected:
            length = context.text.shape[1]
            image, text = args[1][:, :-length], args[1][:, -length:]
            picture = None
            if context.picture is not None:
                keys = attn.norm_added_k(attn.add_k_proj(image))
                picture = _heads(attn, keys), _heads(attn, attn.add_v_proj(image))
            keys, values = _heads(attn, attn.norm_k(attn.to_k(text))), _heads(attn, attn.to_v(text))
            pair = _with_padding_bias(keys, context.padding), pad(values, (0, BIAS_CHANNELS))
            context.projected[block] = Projected(pair, picture)
        return args[0], context.projected[block], *args[2:]

    def _with_one_branch(self, _block: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """cond and uncond are identical before the first cross-attention, which broadcasts this to both."""
        return tuple(x[:1] if self._one_item and torch.is_tensor(x) else x for x in args)

    def _self_attention(
        self, attn: Any, x: torch.Tensor, _text: None, _mask: None, rotary: Pair
    ) -> torch.Tensor:
        q = _rotate(_heads(attn, attn.norm_q(attn.to_q(x))), *rotary)
        k = _rotate(_heads(attn, attn.norm_k(attn.to_k(x))), *rotary)
        out = self._split.attend(q, k, _heads(attn, attn.to_v(x)), self._attention.local)
        return attn.to_out[0](out.flatten(2))

    def _cross_attention(self, attn: Any, x: torch.Tensor, keys: Projected, *_: None) -> torch.Tensor:
        q = _heads(attn, attn.norm_q(attn.to_q(x))).expand(len(keys.text[0]), -1, -1, -1)
        size = q.shape[3]
        widened = pad(q, (0, BIAS_CHANNELS), value=1.0)
        out = self._attention.local(widened, *keys.text, scale=size**-0.5)[..., :size]
        if keys.picture is not None:
            out = out + self._attention.local(q, *keys.picture)
        return attn.to_out[0](out.flatten(2))


def _with_or_without_control(model: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Without its control blocks, VACE has the layers of a text-to-video model and runs as one."""
    if "control_hidden_states" in kwargs:
        return forward(*args, **kwargs)
    return WanTransformer3DModel.forward(model, *args, **kwargs)


def _with_padding_bias(keys: torch.Tensor, copies: int) -> torch.Tensor:
    """Adds log(copies) to the last key's logit, which equals attending to that many copies of it.

    A mask would rule out flash attention, so the term goes into new channels, in which the queries are 1.
    It is split over two of them, because one would round it in half precision.
    """
    bias = math.log(copies) * keys.shape[3] ** 0.5
    rounded = torch.tensor(bias, dtype=keys.dtype).item()
    keys = pad(keys, (0, BIAS_CHANNELS))
    keys[:, -1, :, -2].fill_(rounded)
    keys[:, -1, :, -1].fill_(bias - rounded)
    return keys


def _heads(attn: Any, x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(2, (-1, attn.inner_dim // attn.heads))  # under tensor parallelism, this rank's heads


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    pairs = x.float().unflatten(3, (x.shape[3] // 2, 2))
    cos, sin = cos[..., ::2].float(), sin[..., ::2].float()
    if torch.compiler.is_compiling():  # the compiler fuses real arithmetic only
        real, imaginary = pairs.unbind(4)
        turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=4)
    else:  # neighbouring channels are a complex number, so the rotation is one multiplication
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.complex(cos, sin))
    return turned.flatten(3).to(x.dtype)
