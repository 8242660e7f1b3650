"""Ring attention: each rank keeps its queries, and the keys and values pass from rank to rank.

Attention to each block of keys comes with its log-sum-exp, which says how much of the softmax that block
holds. So the results merge into exactly the attention to all keys. Blocks may differ in size.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch

from models.parallel.exchange import Exchange
from models.parallel.kernel import MergeableKernel, Partial
from models.parallel.mesh import Axis


def attend(
    ring: Axis, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sizes: list[int], kernel: MergeableKernel
) -> torch.Tensor:
    """Tensors are [batch, own tokens, heads, head size], and rank r holds `sizes[r]` tokens."""
    if ring.size == 1:
        return kernel(q, k, v)
    blocks, samples = _spans(sizes), _spans(kernel.lengths or [sum(sizes)])
    out, logsumexp = nothing_merged(q)
    for owner, keys, values in _pass_round(ring, k, v, sizes):
        for sample in samples:
            rows, columns = _overlap(sample, blocks[ring.rank]), _overlap(sample, blocks[owner])
            if rows and columns:
                own = out[:, rows], logsumexp[:, rows]
                merge(own, kernel.partial(q[:, rows], keys[:, columns], values[:, columns]))
    return kernel.finish(out, logsumexp).to(q.dtype)


def nothing_merged(q: torch.Tensor) -> Partial:
    """Attention to no keys. It is in float32, so that rounding does not grow with the number of ranks."""
    return q.new_zeros(q.shape, dtype=torch.float32), q.new_full(q.shape[:3], -torch.inf, dtype=torch.float32)


def merge(total: Partial, part: Partial) -> None:
    """Adds `part` to `total`, in place."""
    (out, logsumexp), (other, other_logsumexp) = total, part
    lead = (other_logsumexp - logsumexp)[..., None]
    out.mul_(torch.sigmoid(-lead)).addcmul_(other, torch.sigmoid(lead))
    logsumexp.copy_(torch.logaddexp(logsumexp, other_logsumexp))


def _pass_round(
    ring: Axis, k: torch.Tensor, v: torch.Tensor, sizes: list[int]
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Each rank's index, keys and values in turn. The next ones are on their way while these are used."""
    block, owner = torch.stack([k.transpose(0, 1), v.transpose(0, 1)], dim=1), ring.rank
    for _ in range(ring.size - 1):
        sent, received = [0] * ring.size, [0] * ring.size
        sent[(ring.rank + 1) % ring.size] = sizes[owner]
        received[ring.rank - 1] = sizes[owner - 1]
        following = Exchange(ring, block, sent, received)
        yield owner, block[:, 0].transpose(0, 1), block[:, 1].transpose(0, 1)
        block, owner = following.wait(), (owner - 1) % ring.size
    yield owner, block[:, 0].transpose(0, 1), block[:, 1].transpose(0, 1)


def _spans(sizes: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _overlap(sample: range, block: range) -> slice | None:
    """Where the sample's tokens lie in the block, if it has any."""
    start, stop = max(sample.start, block.start), min(sample.stop, block.stop)
    return slice(start - block.start, stop - block.start) if start < stop else None
