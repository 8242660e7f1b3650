"""The one entry point of attention over sharded tokens: Ulysses among neighbours, and a ring across them.

Tensors are [batch, own tokens, heads, head size], and rank r of the axis holds `sizes[r]` tokens.
"""

import torch
from torch.nn.functional import pad

from models.parallel import ring, ulysses
from models.parallel.head_groups import head_groups
from models.parallel.kernel import Kernel, MergeableKernel
from models.parallel.mesh import Axis


def attend(
    axis: Axis, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sizes: list[int], kernel: Kernel
) -> torch.Tensor:
    """Self-attention over the tokens of all ranks."""
    if axis.size == 1:
        return kernel(q, k, v)
    if not isinstance(kernel, MergeableKernel):
        # A plain function must see all the tokens at once, so the ring's ranks divide the heads too.
        padded = _with_whole_shares(axis, q, k, v)
        out = ulysses.attend(axis, padded, sizes, lambda _, *qkv: kernel(*qkv), groups=1)
        return out[:, :, : q.shape[2]]
    inner = axis.ulysses
    by_ring_rank = [sizes[start : start + inner.size] for start in range(0, axis.size, inner.size)]
    blocks = [sum(each) for each in by_ring_rank]
    if inner.size == 1:
        return ring.attend(axis.ring, q, k, v, blocks, kernel)

    def attend_heads(heads: slice, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return ring.attend(axis.ring, q, k, v, blocks, kernel.for_heads(heads))

    groups = head_groups(q.shape[2] // inner.size, len(q), min(blocks), q.device.type)
    return ulysses.attend(inner, (q, k, v), by_ring_rank[axis.ring.rank], attend_heads, groups)


def cross_attend(
    axis: Axis, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sizes: list[int], kernel: Kernel
) -> torch.Tensor:
    """Attention from queries that every rank holds in full. Every rank gets the same result."""
    if axis.ring.size > 1 and isinstance(kernel, MergeableKernel):
        # The keys stay where they are, and every rank merges the partial results in the same order.
        own, logsumexp = kernel.partial(q, k, v)
        own = torch.cat([own.float(), logsumexp[..., None]], dim=3)
        total = ring.nothing_merged(q)
        for part in ulysses.gather(axis, own[:, None], [1] * axis.size).unbind(1):
            ring.merge(total, (part[..., :-1], part[..., -1]))
        return kernel.finish(*total).to(q.dtype)
    heads = q.shape[2]
    q, k, v = _with_whole_shares(axis, q, k, v)
    k, v = ulysses.to_heads(axis, torch.cat([k, v]), sizes).chunk(2)
    own = kernel(ulysses.split(axis, q, dim=2), k, v).transpose(1, 2)
    return ulysses.gather(axis, own, ulysses.shard_sizes(axis, q.shape[2])).transpose(1, 2)[:, :, :heads]


def _with_whole_shares(axis: Axis, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Adds heads of zeros until every rank can take the same number."""
    missing = -tensors[0].shape[2] % axis.size
    return [pad(x, (0, 0, 0, missing)) if missing else x for x in tensors]
