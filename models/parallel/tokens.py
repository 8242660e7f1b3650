"""`TokenSplit`, which a family uses to shard a sequence's tokens across the sequence-parallel ranks."""

from collections.abc import Callable

import torch

from models.parallel import attention, ulysses
from models.parallel.kernel import Kernel, MergeableKernel
from models.parallel.mesh import Axis

__all__ = ["MergeableKernel", "TokenSplit"]


class TokenSplit:
    """For one forward pass: `take` this rank's shard, `attend` in each block, and `gather` the output.

    With more ranks than tokens every rank keeps them all, because models cannot reshape an empty shard.
    """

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
        kernel: Kernel,
        sizes: list[int] | None = None,
    ) -> torch.Tensor:
        """Self-attention over all shards. Give `sizes` if the ranks also hold shards of the text."""
        if self.axis.size == 1:
            return kernel(q, k, v)
        return self._across_ranks(attention.attend, q, k, v, kernel, sizes)

    def cross_attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kernel: Kernel) -> torch.Tensor:
        """Attention from queries that every rank holds in full to keys and values that are sharded."""
        if self.axis.size == 1:
            return kernel(q, k, v)
        return self._across_ranks(attention.cross_attend, q, k, v, kernel)

    answer = cross_attend  # its name in release 0.1, which plug-ins may call

    # This keeps collectives out of compiled graphs. One that read `sizes` would be compiled for each size.
    @torch.compiler.disable
    def _across_ranks(
        self,
        attend: Callable[..., torch.Tensor],
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        kernel: Kernel,
        sizes: list[int] | None = None,
    ) -> torch.Tensor:
        return attend(self.axis, q, k, v, sizes or self.sizes, kernel)
