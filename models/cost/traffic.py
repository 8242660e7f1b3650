"""The bytes that a rank sends in a denoising step, for each kind of parallelism.

A collective counts as NCCL runs it at its best: an all-reduce sends nearly twice its tensor, and an
all-gather passes on every other rank's share.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from models.cost.work import Branch, Step
from models.parallel.head_groups import head_groups
from models.parallel.layout import ParallelLayout

FLOAT32 = 4


@dataclass(frozen=True)
class Exchange:
    axis: str  # "cfg", "ring", "sequence", "tensor", or "tokens" for the ring and Ulysses together
    bytes: float
    calls: int
    overlapped: float = 0  # the part that travels while attention runs


def exchanges(step: Step, layout: ParallelLayout) -> list[Exchange]:
    """Those of the rank that has most work. Sharded weights are apart, in `gathered_bytes`."""
    branches = step.on_rank(layout)
    rows = len(branches) - step.passes(layout) + 1  # so many branches share the first pass, and its calls
    passes = [(branches[0], rows), *((branch, 1) for branch in branches[rows:])]
    found = [each for branch, rows in passes for each in _in_one_pass(branch, rows, step.itemsize, layout)]
    if len(step.branches) >= layout.cfg > 1:
        size = sum(_output_bytes(branch, step.itemsize) for branch in branches)
        found.append(Exchange("cfg", size, len(step.branches)))
    return [each for each in found if each.bytes]


def gathered_bytes(step: Step, layout: ParallelLayout, block_bytes: int) -> float:
    """What a rank sends for `shard_weights`. `block_bytes` is the weights of its blocks once gathered."""
    return step.passes(layout) * block_bytes * _to_others(layout.weight_shards)


def _in_one_pass(branch: Branch, rows: int, itemsize: int, layout: ParallelLayout) -> Iterator[Exchange]:
    own, layers, hops = rows * branch.token_share(layout), branch.attentions, layout.ring - 1
    hidden = own * branch.tokens * branch.width * itemsize  # the bytes of a rank's hidden states
    heads = branch.heads // layout.ranks_on_one_node
    groups = head_groups(heads, rows, branch.tokens // layout.ring, "cuda") if layout.sequence > 1 else 1
    # Queries, keys and values go out, and the result comes back, a group of heads at a time.
    size = 4 * layers * hidden / layout.tensor * _to_others(layout.sequence)
    yield Exchange("sequence", size, 2 * layers * groups, overlapped=_to_others(groups))
    # After Ulysses' exchange a rank has more tokens and fewer heads, so its keys are as large as before.
    yield Exchange("ring", 2 * layers * hops * hidden / layout.tensor, layers * hops * groups, overlapped=1)
    summed = own * branch.summed_rows * branch.width * itemsize
    yield Exchange("tensor", 2 * summed * _to_others(layout.tensor), branch.sums)
    yield Exchange("tokens", own * _output_bytes(branch, itemsize) * (layout.token_shards - 1), 1)

    reverse, width = branch.reverse_attentions, branch.reverse_width
    if hops:  # every rank gets every other's partial result
        size = rows * branch.reverse_tokens * width * FLOAT32 * (layout.token_shards - 1)
        yield Exchange("tokens", reverse * size, reverse)
    else:  # keys and values go out, and the result is gathered
        size = (2 * own * branch.tokens + rows * branch.reverse_tokens) * width * itemsize
        yield Exchange("sequence", reverse * size * _to_others(layout.sequence), 2 * reverse)
    if experts := branch.experts:  # there and back, with heads of zeros so that all ranks get as many
        size = hidden * math.ceil(experts.heads / layout.token_shards) / experts.heads
        yield Exchange("tokens", 2 * experts.layers * size * (layout.token_shards - 1), 2 * experts.layers)


def _output_bytes(branch: Branch, itemsize: int) -> int:
    return branch.output_values * (FLOAT32 if branch.float32_output else itemsize)


def _to_others(ranks: int) -> float:
    return (ranks - 1) / ranks
