"""An attention processor for training Wan on a CPU: the stock processor's result, much faster."""

import math

import torch
from diffusers.models.transformers.transformer_wan import WanAttention
from torch import Tensor, nn

from training.text import PADDED_LENGTH


class TrainingAttention:
    """Uses plain matrix products, because the fused CPU kernel's backward pass is slow in bfloat16.

    The last text row must be padding. Its attention logit is raised so that this one row counts for all the
    identical padding rows that the pipeline would add.
    """

    def __call__(
        self, attn: WanAttention, hidden: Tensor, text: Tensor | None, _: None, rotary: tuple[Tensor, Tensor]
    ) -> Tensor:
        source = hidden if text is None else text
        query, key, value = (
            projected.unflatten(2, (attn.heads, -1))
            for projected in (
                _normalise(attn.norm_q, attn.to_q(hidden)),
                _normalise(attn.norm_k, attn.to_k(source)),
                attn.to_v(source),
            )
        )
        if text is None:
            rotation = torch.complex(*(part[..., ::2].float() for part in rotary))
            query, key = _rotate(query, rotation), _rotate(key, rotation)
        logits = query.transpose(1, 2) @ (key * key.shape[-1] ** -0.5).permute(0, 2, 3, 1)
        if text is not None:
            rows = text.shape[1]
            logits = logits + logits.new_tensor([0] * (rows - 1) + [math.log(PADDED_LENGTH - rows + 1)])
        return attn.to_out[0]((logits.softmax(-1) @ value.transpose(1, 2)).transpose(1, 2).flatten(2))


def _normalise(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
    return x * torch.rsqrt(mean_square + norm.eps) * norm.weight.to(x.dtype)


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotation).flatten(-2).to(x.dtype)
