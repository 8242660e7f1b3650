"""The types that describe a denoising step's work, whatever the layout, and one rank's share of its FLOPs."""

import math
from dataclasses import dataclass

from models.errors import SetupError
from models.parallel.layout import ParallelLayout


class CannotCount(SetupError):
    """There is no rule for this model's FLOPs, or for this request's."""


@dataclass(frozen=True)
class Experts:
    """MAGI-2's mixture of experts, of which each rank holds whole heads."""

    heads: int
    layers: int
    flops: int
    router_flops: int


@dataclass(frozen=True)
class Branch:
    """One guidance branch's forward pass. The FLOPs are grouped by how a layout divides them."""

    linear_flops: int  # in the blocks' layers, which are divided by tokens and by tensor parallelism
    attention_flops: int  # in self-attention, which is divided likewise
    layers: int  # the number of weight matrices that it runs
    output_values: int
    tokens: int = 0  # with the text's, if those pass through the blocks
    width: int = 0
    heads: int = 1
    attentions: int = 0  # the number of self-attention layers
    # How many rows of `width` values tensor parallelism sums over its ranks, and in how many calls.
    summed_rows: int = 0
    sums: int = 0
    token_flops: int = 0  # divided by tokens only
    repeated_flops: int = 0  # computed by every rank
    # Attention from tokens that every rank holds to the split ones: its number of layers, and their width.
    reverse_attentions: int = 0
    reverse_width: int = 0
    reverse_tokens: int = 0
    experts: Experts | None = None
    float32_output: bool = False

    def rank_flops(self, layout: ParallelLayout) -> float:
        """On the rank that has most."""
        own = self.token_share(layout)
        flops = own * ((self.linear_flops + self.attention_flops) / layout.tensor + self.token_flops)
        if experts := self.experts:
            heads = math.ceil(experts.heads / layout.token_shards) / experts.heads
            flops += heads * (experts.flops / layout.tensor + experts.router_flops)
        return flops + self.repeated_flops

    def token_share(self, layout: ParallelLayout) -> float:
        return math.ceil(self.tokens / layout.token_shards) / self.tokens if self.tokens else 1


@dataclass(frozen=True)
class Step:
    branches: tuple[Branch, ...]
    itemsize: int
    batched: int = 1  # how many of a rank's branches may share a forward pass
    packed: bool = False  # True if they then form one sequence, rather than a batch
    rough: bool = False  # True if the count is by the general rule, for an architecture that it may not suit

    @property
    def flops(self) -> float:
        return self.rank_flops(ParallelLayout())

    def on_rank(self, layout: ParallelLayout) -> tuple[Branch, ...]:
        """The first rank's branches. No rank has more."""
        return self.branches[:: layout.cfg]

    def passes(self, layout: ParallelLayout) -> int:
        return 1 + max(0, len(self.on_rank(layout)) - (self.batched if layout.cfg == 1 else 1))

    def rank_flops(self, layout: ParallelLayout) -> float:
        return sum(branch.rank_flops(layout) for branch in self.on_rank(layout))
