"""Runs diffusers' Wan transformer faster and over several ranks, through processors and hooks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad

from models.attention import Attention
from models.families.wan import TEXT_LENGTH
from models.parallel import ulysses

KeysValues = tuple[torch.Tensor, torch.Tensor]


@dataclass
class Context:
    """The text and picture that a forward pass attends to. It lasts for a request's steps."""

    text: torch.Tensor
    bias: torch.Tensor | None
    picture: torch.Tensor | None
    projected: dict[torch.nn.Module, KeysValues] = field(default_factory=dict)

    @classmethod
    def of(cls, texts: Sequence[torch.Tensor], picture: torch.Tensor | None, dtype: torch.dtype) -> "Context":
        """Wan attends to 512 rows, zeros after the prompt's.

        Identical keys act as one with log(count) added to its logit. Only float32 folds them: in half
        precision the logarithm would round, and a bias rules out the flash kernel.
        """
        rows = max(len(text) for text in texts) + 1
        fold = dtype == torch.float32 and rows < TEXT_LENGTH
        rows = rows if fold else TEXT_LENGTH
        padded = torch.stack([pad(text, (0, 0, 0, rows - len(text))) for text in texts]).to(dtype)
        bias = None
        if fold:
            bias = padded.new_zeros(1, 1, 1, rows)
            bias[..., -1] = math.log(TEXT_LENGTH - rows + 1)
        return cls(padded, bias, None if picture is None else picture.to(dtype))


class WanTransformer:
    def __init__(self, model: Any, attention: Attention) -> None:
        self._model = model
        self._attention = attention
        self._context: Context | None = None
        self._sizes: list[int] = []
        for block in model.blocks:
            block.attn1.set_processor(self._self_attention)
            block.attn2.set_processor(self._cross_attention)
        if attention.axis.size > 1:
            self._split_tokens()

    def __call__(self, latents: torch.Tensor, timestep: torch.Tensor, context: Context) -> torch.Tensor:
        """`timestep` is [batch], or [batch, tokens]."""
        axis = self._attention.axis
        tokens = math.prod(latents.shape[2:]) // math.prod(self._model.config.patch_size)
        self._sizes = ulysses.shares(axis, tokens)
        if timestep.ndim == 2:
            own = ulysses.split(axis, timestep)
            timestep = own if own.numel() else timestep[:, 0]
        self._context = context
        try:
            return self._model(latents, timestep, context.text, context.picture, return_dict=False)[0]
        finally:
            self._context = None

    def _split_tokens(self) -> None:
        axis, model = self._attention.axis, self._model
        model.rope.register_forward_hook(lambda _, __, out: tuple(ulysses.split(axis, t) for t in out))
        model.blocks[0].register_forward_pre_hook(lambda _, args: (ulysses.split(axis, args[0]), *args[1:]))
        model.proj_out.register_forward_hook(lambda _, __, out: ulysses.gather(axis, out, self._sizes))

    def _self_attention(
        self, attn: Any, x: torch.Tensor, _text: None, _mask: None, rotary: KeysValues
    ) -> torch.Tensor:
        q = _rotate(_heads(attn, attn.norm_q(attn.to_q(x))), *rotary)
        k = _rotate(_heads(attn, attn.norm_k(attn.to_k(x))), *rotary)
        out = self._attention.across(q, k, _heads(attn, attn.to_v(x)), self._sizes)
        return attn.to_out[0](out.flatten(2))

    def _cross_attention(
        self, attn: Any, x: torch.Tensor, rows: torch.Tensor, _mask: None, _rotary: None
    ) -> torch.Tensor:
        context = self._context
        assert context is not None

        def project(source: torch.Tensor, to_k: Any, norm: Any, to_v: Any) -> KeysValues:
            if to_k not in context.projected:
                context.projected[to_k] = _heads(attn, norm(to_k(source))), _heads(attn, to_v(source))
            return context.projected[to_k]

        picture, text = rows.split([rows.shape[1] - context.text.shape[1], context.text.shape[1]], dim=1)
        q = _heads(attn, attn.norm_q(attn.to_q(x)))
        out = self._attention.local(q, *project(text, attn.to_k, attn.norm_k, attn.to_v), context.bias)
        if context.picture is not None:
            keys_values = project(picture, attn.add_k_proj, attn.norm_added_k, attn.add_v_proj)
            out = out + self._attention.local(q, *keys_values)
        return attn.to_out[0](out.flatten(2))


def _heads(attn: Any, x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(2, (attn.heads, x.shape[2] // attn.heads))


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Neighbouring channels are a complex number, so the rotation is one multiplication."""
    pairs = torch.view_as_complex(x.float().unflatten(3, (x.shape[3] // 2, 2)))
    turn = torch.complex(cos[..., ::2].float(), sin[..., ::2].float())
    return torch.view_as_real(pairs * turn).flatten(3).to(x.dtype)
