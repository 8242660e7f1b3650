"""Ulysses sequence parallelism. Shards may differ in size, so no token is padded or masked.

Outside attention, a rank holds all heads of some tokens. An all-to-all gives it some heads of all tokens for
the attention itself, and another one undoes that.
"""

from collections.abc import Callable
from math import prod

import torch
import torch.distributed as dist

from models.parallel.mesh import Axis

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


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
    return _all_to_all(axis, copies, [x.shape[1]] * axis.size, sizes).transpose(0, 1)


def attend(
    axis: Axis, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sizes: list[int], kernel: Kernel
) -> torch.Tensor:
    """The entry point of all sequence-parallel self-attention. There is no mask.

    Tensors are [batch, own tokens, heads, head size], and rank r holds `sizes[r]` tokens.
    """
    return kernel(q, k, v) if axis.size == 1 else _attend_across_ranks(axis, q, k, v, sizes, kernel)


@torch.compiler.disable  # collectives stay out of compiled graphs
def _attend_across_ranks(
    axis: Axis, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sizes: list[int], kernel: Kernel
) -> torch.Tensor:
    # q, k and v are stacked along the batch, so that one all-to-all carries all three.
    q, k, v = to_heads(axis, torch.cat([q, k, v]), sizes).chunk(3)
    return to_tokens(axis, kernel(q, k, v), sizes)


def to_heads(axis: Axis, x: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """[batch, own tokens, heads, d] to [batch, all tokens, own heads, d]."""
    by_rank = x.unflatten(2, (axis.size, x.shape[2] // axis.size)).permute(2, 1, 0, 3, 4).flatten(0, 1)
    return _all_to_all(axis, by_rank, [x.shape[1]] * axis.size, sizes).transpose(0, 1)


def to_tokens(axis: Axis, x: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    """The inverse of `to_heads`."""
    own = sizes[axis.rank]
    by_rank = _all_to_all(axis, x.transpose(0, 1), sizes, [own] * axis.size)
    return by_rank.unflatten(0, (axis.size, own)).permute(2, 1, 0, 3, 4).flatten(2, 3)


def _all_to_all(axis: Axis, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
    width = prod(rows.shape[1:])
    out = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(
        out.view(-1),
        rows.contiguous().view(-1),
        [count * width for count in received],
        [count * width for count in sent],
        group=axis.group,
    )
    return out
