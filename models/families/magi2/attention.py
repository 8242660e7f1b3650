"""MAGI-2's self-attention: QK norm, RoPE, attention sinks and an output gate, over all ranks' tokens."""

import torch
from torch import nn

from models.families.magi2.arch import TransformerConfig
from models.families.magi2.layers import ModalityLinear, ModalityRMSNorm, weight
from models.families.magi2.sequence import PackedSequence
from models.families.magi2.sinks import SinkKernel
from models.parallel.attention import attend

Rotation = tuple[torch.Tensor, torch.Tensor]  # sines and cosines, [tokens, angles]


class SelfAttention(nn.Module):
    def __init__(self, arch: TransformerConfig, weight_sets: int, dtype: torch.dtype, backend: str) -> None:
        super().__init__()
        self._head_dim, self._backend = arch.head_dim, backend
        width = arch.hidden_size
        self.pre_norm = ModalityRMSNorm(weight_sets, width)
        self.q_norm, self.k_norm = (
            ModalityRMSNorm(weight_sets, arch.head_dim),
            ModalityRMSNorm(weight_sets, arch.head_dim),
        )
        self.sinks = weight(1, arch.heads)
        self.linear_qkv = ModalityLinear(weight_sets, 3 * width, width, dtype=dtype)
        self.linear_g = ModalityLinear(weight_sets, arch.heads, width, dtype=dtype)
        self.linear_proj = ModalityLinear(weight_sets, width, width, dtype=dtype)

    def forward(self, x: torch.Tensor, tokens: PackedSequence, rotation: Rotation) -> torch.Tensor:
        x = self.pre_norm(x, tokens).to(x.dtype)
        heads = self.sinks.shape[1]  # under tensor parallelism, this rank's
        q, k, v = self.linear_qkv(x, tokens).unflatten(1, (3, heads, self._head_dim)).unbind(1)
        q = _rotate(self.q_norm(q, tokens), *rotation).to(x.dtype)
        k = _rotate(self.k_norm(k, tokens), *rotation).to(x.dtype)
        kernel = SinkKernel(self.sinks[0], self._backend, tokens.lengths)
        out = attend(tokens.axis, q[None], k[None], v[None], tokens.sizes, kernel)[0]
        gates = self.linear_g(x, tokens).sigmoid()
        return self.linear_proj((out * gates[..., None]).flatten(1), tokens)


def _rotate(x: torch.Tensor, sin: torch.Tensor, cos: torch.Tensor) -> torch.Tensor:
    """Applies RoPE, pairing channel j with j + angles. The remaining channels are not rotated."""
    angles, sin, cos = sin.shape[1], sin[:, None], cos[:, None]
    u, v, rest = x.tensor_split([angles, 2 * angles], dim=2)
    return torch.cat([u * cos - v * sin, v * cos + u * sin, rest], dim=2)
