"""The transformer's small parts."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import linear, rms_norm

from models.families.magi2.sequence import Packed

EPS = 1e-6
_LIMIT, _SLOPE = 7.0, 1.702


def weight(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    """To be replaced by the checkpoint's."""
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


def activate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """A clamped SwiGLU, in float32."""
    g = gate.clamp(max=_LIMIT).float()
    return g.mul(_SLOPE).sigmoid_().mul_(g).mul_(up.clamp(-_LIMIT, _LIMIT).float().add_(1)).to(gate.dtype)


def glu(y: torch.Tensor) -> torch.Tensor:
    return activate(y[..., 0::2], y[..., 1::2])


class Slabs(nn.Module):
    """A weight with one slab for all tokens, or one per modality, stacked along its first dimension."""

    def __init__(self, slabs: int, rows: int, *columns: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.slabs = slabs
        self.weight = weight(slabs * rows, *columns, dtype=dtype)

    def each(
        self, operation: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], x: torch.Tensor, tokens: Packed
    ) -> torch.Tensor:
        if self.slabs == 1:
            return operation(x, self.weight)
        slabs = self.weight.chunk(self.slabs)
        return torch.cat([operation(rows, slabs[modality]) for modality, rows in tokens.runs(x)])


class Linear(Slabs):
    def forward(self, x: torch.Tensor, tokens: Packed) -> torch.Tensor:
        return self.each(linear, x, tokens)


class Norm(Slabs):
    def forward(self, x: torch.Tensor, tokens: Packed) -> torch.Tensor:
        """Returns float32."""
        return self.each(norm, x, tokens)


class NormedProjection(Slabs):
    def forward(self, x: torch.Tensor, matrix: torch.Tensor, tokens: Packed) -> torch.Tensor:
        """`norm(x) @ matrix`. The result is narrow, so scaling it spares a pass over the wide `x`."""
        x = x.float()
        product = self.each(lambda rows, gain: rows @ ((1 + gain)[:, None] * matrix), x, tokens)
        mean_square = torch.linalg.vector_norm(x, dim=1, keepdim=True).square() / x.shape[1]
        return product * (mean_square + EPS).rsqrt()


def norm(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return rms_norm(x.float(), gain.shape, 1 + gain, EPS)
