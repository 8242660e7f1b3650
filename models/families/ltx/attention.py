"""Attention processors for LTX-Video and LTX-2, with the configured backend and sequence parallelism."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers.transformer_ltx2 import (
    apply_interleaved_rotary_emb,
    apply_split_rotary_emb,
)

from models.optimize.attention import Attention
from models.parallel.tokens import TokenSplit

Rotary = tuple[torch.Tensor, torch.Tensor]


class Processor:
    """An attention processor. It is a class because diffusers inspects `__call__` to choose its keywords."""

    def __init__(self, attend: Callable[..., torch.Tensor]) -> None:
        self._attend = attend

    def __call__(
        self,
        attn: Any,
        x: torch.Tensor,
        source: torch.Tensor | None,
        bias: torch.Tensor | None,
        rotary: Rotary | None,
        key_rotary: Rotary | None = None,
        perturbation_mask: torch.Tensor | None = None,
        all_perturbed: bool | None = None,
    ) -> torch.Tensor:
        source = x if source is None else source
        heads = attn.heads, attn.head_dim
        out = attn.to_v(source).unflatten(2, heads)
        if not all_perturbed:  # spatio-temporal guidance passes the values straight through
            q, k = attn.norm_q(attn.to_q(x)), attn.norm_k(attn.to_k(source))
            if rotary is not None:
                halves = getattr(attn, "rope_type", None) == "split"
                rotate = apply_split_rotary_emb if halves else apply_interleaved_rotary_emb
                q, k = rotate(q, rotary), rotate(k, key_rotary or rotary)
            mask = () if bias is None else (bias[:, None],)
            out = self._attend(q.unflatten(2, heads), k.unflatten(2, heads), out, *mask)
        if getattr(attn, "to_gate_logits", None) is not None:
            out = out * (2 * attn.to_gate_logits(x).sigmoid()).unsqueeze(3)
        return attn.to_out[0](out.flatten(2))


class VideoSequenceParallel:
    """Installs the processors. Video tokens are sharded; every rank holds all the text and audio tokens."""

    def __init__(self, model: Any, attention: Attention) -> None:
        self._attention = attention
        self._split = TokenSplit(attention.axis, 0)
        special = {
            "attn1": Processor(lambda q, k, v: self._split.attend(q, k, v, attention.local)),
            "video_to_audio_attn": Processor(
                lambda q, k, v: self._split.cross_attend(q, k, v, attention.local)
            ),
        }
        for block in model.transformer_blocks:
            for name, module in block.named_children():
                if hasattr(module, "set_processor"):
                    module.set_processor(special.get(name) or Processor(attention.local))

    def begin(self, tokens: int) -> TokenSplit:
        """Call before a forward pass; split its inputs and gather its output with the result."""
        self._split = TokenSplit(self._attention.axis, tokens)
        return self._split
