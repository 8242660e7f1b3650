"""One sequence's tokens, shared out among the sequence-parallel ranks."""

import torch

from models.parallel import ulysses
from models.parallel.mesh import Axis

_attend = torch.compiler.disable(ulysses.attend)  # collectives stay out of compiled graphs


class TokenSplit:
    """With more ranks than tokens every rank keeps them all, since models cannot reshape an empty share."""

    def __init__(self, axis: Axis, tokens: int) -> None:
        self.axis = axis if tokens >= axis.size else Axis()
        self.sizes = ulysses.shard_sizes(self.axis, tokens)

    def take(self, x: torch.Tensor, dim: int = 1) -> torch.Tensor:
        return ulysses.split(self.axis, x, dim)

    def gather(self, x: torch.Tensor) -> torch.Tensor:
        return ulysses.gather(self.axis, x, self.sizes)

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        kernel: ulysses.Kernel,
        sizes: list[int] | None = None,
    ) -> torch.Tensor:
        """Self-attention among the split tokens. Give `sizes` if ranks hold other tokens beside them."""
        if self.axis.size == 1:
            return kernel(q, k, v)
        return _attend(self.axis, q, k, v, sizes or self.sizes, kernel)

    def answer(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kernel: ulysses.Kernel
    ) -> torch.Tensor:
        """Attention from queries that every rank holds in full to the split tokens."""
        return kernel(q, k, v) if self.axis.size == 1 else self._answer(q, k, v, kernel)

    @torch.compiler.disable
    def _answer(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kernel: ulysses.Kernel
    ) -> torch.Tensor:
        axis = self.axis
        k, v = ulysses.to_heads(axis, torch.cat([k, v]), self.sizes).chunk(2)
        own_heads = kernel(ulysses.split(axis, q, dim=2), k, v).transpose(1, 2)
        return ulysses.gather(axis, own_heads, ulysses.shard_sizes(axis, q.shape[2])).transpose(1, 2)
