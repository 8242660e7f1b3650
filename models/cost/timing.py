"""Turns a step's FLOPs and bytes into seconds, at stated speeds."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from models.cost.traffic import Exchange, exchanges
from models.cost.work import Step
from models.parallel.layout import ParallelLayout

# What a collective costs however small it is: the host issues it, and the ranks meet.
CALL_S = 50e-6
# What the host takes to launch one weight matrix's kernel and the small ones around it. A rank with
# little work waits for its host, so more ranks stop helping.
LAUNCH_S = 50e-6
# GB/s. One thread copies memory-mapped weights into pinned buffers before they can be uploaded.
STAGING_SPEED = 10
# Recent GPUs compute about this many FLOPs in the time that they take to read or write a byte.
FLOPS_PER_BYTE = 200
# The bytes read and written for each value of attention's result: by Ulysses, which reorders the queries,
# keys, values and result, and by each hop of a ring, which merges a partial result in float32.
REORDERED_BYTES, MERGED_BYTES = 20, 18


@dataclass(frozen=True)
class Speeds:
    """The defaults describe H100s with NVLink. Links are in GB/s each way."""

    tflops: float = 500  # half of the card's peak in bf16
    link: float = 225  # from a GPU to the others in its node: half of NVLink's peak
    network: float = 200  # out of a whole node: half of the peak of eight 400 Gbit/s adapters
    host_link: float = 25  # from host memory to a GPU: PCIe 4, or two GPUs behind one PCIe 5 switch


@dataclass(frozen=True)
class WeightTraffic:
    """The bytes of weights that reach a rank in a step. They travel a block ahead of the computation."""

    gathered: float = 0  # from other ranks, under `shard_weights`
    uploaded: float = 0  # from the host, under sequential offload
    mapped: bool = False  # True if the host's copy is memory-mapped, rather than pinned


@dataclass(frozen=True)
class StepTime:
    seconds: float
    flops: float  # of the rank that has most
    bytes_in_node: float  # that it sends
    bytes_between_nodes: float


def step_time(
    step: Step,
    layout: ParallelLayout,
    speeds: Speeds,
    nodes: Sequence[Hashable] = (),
    weights: WeightTraffic = WeightTraffic(),
) -> StepTime:
    """`nodes` names each rank's node, in the ranks' order. Without it, they are all on one."""
    sent = exchanges(step, layout)
    load = {each.axis: _network_load(each.axis, layout, nodes) for each in sent}

    def on_wire(each: Exchange) -> float:
        return each.bytes / 1e9 * max(1 / speeds.link, load[each.axis] / speeds.network)

    attention, computing = (flops / speeds.tflops / 1e12 for flops in _effective_flops(step, layout))
    computing += 2 * weights.gathered * FLOPS_PER_BYTE / speeds.tflops / 1e12  # FSDP copies what it gathers
    waiting = sum(on_wire(each) + CALL_S * each.calls * (1 - each.overlapped) for each in sent)
    # The last of a ring's blocks of attention has nothing left to pass on.
    for axis, cover in (("sequence", attention), ("ring", attention * (1 - 1 / layout.ring))):
        waiting -= min(cover, sum(on_wire(each) * each.overlapped for each in sent if each.axis == axis))
    calls = sum(each.calls for each in sent)
    launching = LAUNCH_S * (step.passes(layout) * step.branches[0].layers + calls) + CALL_S * calls
    between = sum(each.bytes for each in sent if load[each.axis])
    in_node = sum(each.bytes for each in sent) - between + weights.gathered
    # The host and the links work beside the GPU, so the slowest of them sets the pace.
    seconds = max(
        computing + waiting,
        launching,
        in_node / 1e9 / speeds.link,
        weights.uploaded / 1e9 / min(speeds.host_link, STAGING_SPEED if weights.mapped else math.inf),
    )
    return StepTime(seconds, step.rank_flops(layout), in_node, between)


def _effective_flops(step: Step, layout: ParallelLayout) -> tuple[float, float]:
    """Of attention, and of the whole step. Copying and idling count as the FLOPs that they displace."""
    branches = step.on_rank(layout)
    share = branches[0].token_share(layout) / layout.tensor
    attention = share * sum(branch.attention_flops for branch in branches)
    values = share * sum(branch.attentions * branch.tokens * branch.width for branch in branches)
    moved = REORDERED_BYTES * (layout.sequence > 1) + MERGED_BYTES * layout.ring * (layout.ring > 1)
    extra = values * moved * FLOPS_PER_BYTE
    if step.packed and len(branches) > 1 and layout.ring > 2:
        # A rank idles while it holds the other branch's keys, and the ring waits for the ranks that do not.
        extra += attention * (1 - 2 / layout.ring)
    return attention + extra, step.rank_flops(layout) + extra


def _network_load(axis: str, layout: ParallelLayout, nodes: Sequence[Hashable]) -> float:
    """The most bytes that leave a node, for each byte that one rank sends along this axis."""
    inner = layout.ranks_on_one_node
    if axis == "tokens":  # each rank sends to all the others that split tokens
        size = inner * layout.ring
        groups = [Counter(nodes[start : start + size]) for start in range(0, len(nodes), size)]
        return max((count * (1 - count / size) for group in groups for count in group.values()), default=0)
    if axis not in ("ring", "cfg"):  # placement keeps those ranks on one node
        return 0
    stride, size = (inner, layout.ring) if axis == "ring" else (inner * layout.ring, layout.cfg)
    leaving: Counter[Hashable] = Counter()
    for rank, node in enumerate(nodes):
        first = rank - rank // stride % size * stride
        leaving[node] += nodes[first + (rank - first + stride) % (size * stride)] != node
    return max(leaving.values(), default=0)
