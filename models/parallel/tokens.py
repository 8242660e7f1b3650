"""`TokenSplit`, which a family uses to shard a sequence's tokens across the sequence-parallel ranks."""

import torch

from models.parallel import ulysses
from models.parallel.mesh import Axis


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
        kernel: ulysses.Kernel,
        sizes: list[int] | None = None,
    ) -> torch.Tensor:
        """Self-attention over all shards. Give `sizes` if the ranks also hold shards of the text."""
        return kernel(q, k, v) if self.axis.size == 1 else self._attend(q, k, v, kernel, sizes)

    def cross_attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kernel: ulysses.Kernel
    ) -> torch.Tensor:
        """Attention from queries that every rank holds in full to keys and values that are sharded."""
        return kernel(q, k, v) if self.axis.size == 1 else self._cross_attend(q, k, v, kernel)

    answer = cross_attend  # its name in release 0.1, which plug-ins may call

    @torch.compiler.disable  # a graph that read `sizes` would be compiled again for each request size
    def _attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        kernel: ulysses.Kernel,
        sizes: list[int] | None,
    ) -> torch.Tensor:
        return ulysses.attend(self.axis, q, k, v, sizes or self.sizes, kernel)

    @torch.compiler.disable
    def _cross_attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, kernel: ulysses.Kernel
    ) -> torch.Tensor:
        axis = self.axis
        k, v = ulysses.to_heads(axis, torch.cat([k, v]), self.sizes).chunk(2)
        own_heads = kernel(ulysses.split(axis, q, dim=2), k, v).transpose(1, 2)
        return ulysses.gather(axis, own_heads, ulysses.shard_sizes(axis, q.shape[2])).transpose(1, 2)
