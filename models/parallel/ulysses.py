"""Ulysses sequence parallelism. Shards may differ in size, so no token is padded or masked.

Outside attention, a rank holds all heads of some tokens. An all-to-all gives it some heads of all tokens for
the attention itself, and another one undoes that.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from models.parallel.exchange import Exchange
from models.parallel.mesh import Axis

# From some of the heads, and their q, k and v for all tokens, to their attention.
AttendHeads = Callable[[slice, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def shard_sizes(axis: Axis, tokens: int) -> list[int]:
    """How many tokens each rank holds."""
    return [tokens // axis.size + (rank < tokens % axis.size) for rank in range(axis.size)]


def split(axis: Axis, x: torch.Tensor, dim: int = 1) -> torch.Tensor:
    """This rank's tokens."""
    return x.split(shard_sizes(axis, x.shape[dim]), dim)[axis.rank]


def gather(axis: Axis, x: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """All ranks' tokens in order, from [batch, own tokens, ...]."""
    if axis.size == 1:
        return x
    copies = torch.cat([x.transpose(0, 1)] * axis.size)  # gloo has no uneven all-gather
    return Exchange(axis, copies, [x.shape[1]] * axis.size, sizes).wait().transpose(0, 1)


def attend(
    axis: Axis, qkv: Sequence[torch.Tensor], sizes: list[int], attend_heads: AttendHeads, groups: int
) -> torch.Tensor:
    """q, k and v are [batch, own tokens, heads, head size], and rank r holds `sizes[r]` tokens.

    A rank's heads are cut into `groups`. While it attends with one, the next arrives and the last one leaves.
    """
    batch, own, heads, size = qkv[0].shape
    each, from_all = heads // axis.size, [own] * axis.size
    cuts = [slice(*bounds) for bounds in pairwise(each * index // groups for index in range(groups + 1))]

    def by_rank(x: torch.Tensor) -> torch.Tensor:
        """A view as [ranks, own tokens, batch, a rank's heads, head size]."""
        return x.unflatten(2, (axis.size, each)).permute(2, 1, 0, 3, 4)

    def fetch(cut: slice) -> Exchange:
        stacked = torch.stack([by_rank(x)[:, :, :, cut] for x in qkv], dim=2)  # one all-to-all for all three
        return Exchange(axis, stacked.flatten(0, 1), from_all, sizes)

    def attend_and_return(cut: slice, arrived: Exchange) -> Exchange:
        in_model = slice(axis.rank * each + cut.start, axis.rank * each + cut.stop)
        out = attend_heads(in_model, *arrived.wait().permute(1, 2, 0, 3, 4))
        return Exchange(axis, out.transpose(0, 1), sizes, from_all)

    arriving, returning = [fetch(cuts[0])], []
    for index, cut in enumerate(cuts):
        if index + 1 < groups:
            arriving.append(fetch(cuts[index + 1]))
        returning.append(attend_and_return(cut, arriving[index]))
    out = qkv[0].new_empty(batch, own, heads, size)
    for cut, exchange in zip(cuts, returning, strict=True):
        by_rank(out)[:, :, :, cut] = exchange.wait().unflatten(0, (axis.size, own))
    return out


def to_heads(axis: Axis, x: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """[batch, own tokens, heads, d] to [batch, all tokens, own heads, d]."""
    by_rank = x.unflatten(2, (axis.size, x.shape[2] // axis.size)).permute(2, 1, 0, 3, 4).flatten(0, 1)
    return Exchange(axis, by_rank, [x.shape[1]] * axis.size, sizes).wait().transpose(0, 1)


def to_tokens(axis: Axis, x: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """The inverse of `to_heads`."""
    own = sizes[axis.rank]
    by_rank = Exchange(axis, x.transpose(0, 1), sizes, [own] * axis.size).wait()
    return by_rank.unflatten(0, (axis.size, own)).permute(2, 1, 0, 3, 4).flatten(2, 3)
