"""Attention with a sink: one extra logit per head in the softmax, whose value vector is zero.

That equals plain attention multiplied by sigmoid(logsumexp - sink). So any fused kernel that returns its
log-sum-exp can compute it, without materialising the score matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from models.errors import SetupError
from models.optimize.logsumexp import attention_with_logsumexp, logsumexp_fault
from models.parallel.kernel import MergeableKernel, Partial


@dataclass
class SinkKernel(MergeableKernel):
    sinks: torch.Tensor  # [heads]
    backend: str  # its name in diffusers
    lengths: Sequence[int] | None = None

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        if self.lengths is None:
            return self.finish(*self.partial(q, k, v))
        samples = zip(*(x.split(list(self.lengths), dim=1) for x in (q, k, v)), strict=True)
        return torch.cat([self.finish(*self.partial(*sample)) for sample in samples], dim=1)

    def partial(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Partial:
        return attention_with_logsumexp(self.backend, q, k, v)

    def finish(self, out: torch.Tensor, logsumexp: torch.Tensor) -> torch.Tensor:
        return out.mul_(torch.sigmoid(logsumexp - self.sinks)[..., None])

    def for_heads(self, heads: slice) -> "SinkKernel":
        return replace(self, sinks=self.sinks[heads])


def check_backend(backend: str, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
    if fault := logsumexp_fault(backend, head_dim, device, dtype):
        raise SetupError(
            f"attention {backend!r} does not give the log-sum-exp that MAGI-2's sinks need on this "
            f"{device.type} ({fault}); use auto"
        )
