"""Parts of MAGI-2's transformer: SwiGLU, and linear and norm layers with per-modality weights."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import linear, rms_norm

from models.families.magi2.sequence import PackedSequence

EPS = 1e-6
_LIMIT, _SLOPE = 7.0, 1.702


def weight(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    """An uninitialised parameter, which loading replaces with the checkpoint's tensor."""
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """A clamped SwiGLU, in float32."""
    g = gate.clamp(max=_LIMIT).float()
    return g.mul(_SLOPE).sigmoid_().mul_(g).mul_(up.clamp(-_LIMIT, _LIMIT).float().add_(1)).to(gate.dtype)


def interleaved_swiglu(y: torch.Tensor) -> torch.Tensor:
    return swiglu(y[..., 0::2], y[..., 1::2])


class PerModalityWeight(nn.Module):
    """Holds one weight for all tokens, or one per modality, concatenated along the first dimension."""

    def __init__(
        self, weight_sets: int, rows: int, *columns: int, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.weight_sets = weight_sets
        self.weight = weight(weight_sets * rows, *columns, dtype=dtype)

    def apply_by_modality(
        self,
        operation: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        x: torch.Tensor,
        tokens: PackedSequence,
    ) -> torch.Tensor:
        if self.weight_sets == 1:
            return operation(x, self.weight)
        weight_sets = self.weight.chunk(self.weight_sets)
        return torch.cat([operation(rows, weight_sets[modality]) for modality, rows in tokens.runs(x)])


class ModalityLinear(PerModalityWeight):
    def forward(self, x: torch.Tensor, tokens: PackedSequence) -> torch.Tensor:
        return self.apply_by_modality(linear, x, tokens)


class ModalityRMSNorm(PerModalityWeight):
    def forward(self, x: torch.Tensor, tokens: PackedSequence) -> torch.Tensor:
        """Returns float32."""
        return self.apply_by_modality(norm, x, tokens)


class NormedProjection(PerModalityWeight):
    def forward(self, x: torch.Tensor, matrix: torch.Tensor, tokens: PackedSequence) -> torch.Tensor:
        """Computes `norm(x) @ matrix`, scaling the narrow product rather than the wide `x` to save time."""
        x = x.float()
        product = self.apply_by_modality(lambda rows, gain: rows @ ((1 + gain)[:, None] * matrix), x, tokens)
        mean_square = torch.linalg.vector_norm(x, dim=1, keepdim=True).square() / x.shape[1]
        return product * (mean_square + EPS).rsqrt()


def norm(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return rms_norm(x.float(), gain.shape, 1 + gain, EPS)
