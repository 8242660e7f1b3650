"""`shard_weights`: refuses it where there is nothing to shard, and finds the ranks that share one copy."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from deployments.planning.hardware import Node
from deployments.planning.placement import check_layout
from deployments.settings.model import ModelSettings
from models.errors import SetupError
from models.families.protocol import Family
from models.loading.checkpoint import INDEX
from models.loading.components.survey import check_divisible
from models.loading.weight_sizes import is_reachable
from models.parallel.layout import ParallelLayout


def check_sharding(settings: ModelSettings, family: Family) -> None:
    layout, checkpoint = settings.parallel, family.checkpoint
    if not layout.shard_weights and layout.tensor == 1:
        return
    check_layout(settings, family.card)  # first, because what follows divides by the degrees
    indexed = is_reachable(checkpoint, INDEX) and checkpoint.file(INDEX)
    components = checkpoint.components() if indexed else {}
    for name in components:
        if name.startswith("transformer") and name not in settings.components:
            check_divisible(checkpoint, name)
    if not layout.shard_weights:
        return
    if "unet" in components:
        raise SetupError(f"shard_weights needs a transformer, but {settings.source} has a UNet; valid: false")
    if 1 < layout.repeat < layout.ranks:
        raise SetupError(
            f"shard_weights: a number of ranks is for a model with no other parallelism, but this one has "
            f"{layout.ranks // layout.repeat} ranks already; valid: true, false, auto"
        )
    if layout.ranks == 1:
        faster = "raise sequence_parallel or ring_parallel, or " if family.card.splits_tokens else ""
        raise SetupError(
            f"shard_weights: true divides the weights among a replica's ranks, but it has one; {faster}"
            "give the number of ranks, as in shard_weights: 2"
        )
    if layout.weight_shards == 1:
        raise SetupError(
            "shard_weights: tensor_parallel has already divided the weights among all these ranks; "
            "set it to false, or add ranks with cfg_parallel, sequence_parallel or ring_parallel"
        )


def on_nodes(layout: ParallelLayout, nodes: Sequence[Node] | None) -> ParallelLayout:
    """The layout with a copy of the weights for each node that its ranks will need, as far as is known."""
    if not layout.shard_weights:
        return layout
    if nodes is None:
        # Only these ranks are sure to share a node. If they hold no shards, hope that all will.
        return replace(layout, ranks_per_copy=layout.ranks_on_one_node) if layout.sequence > 1 else layout
    counts, left = [], layout.ranks
    for gpus in sorted((node.gpus for node in nodes), reverse=True):
        counts.append(min(left, gpus - gpus % layout.ranks_on_one_node))
        left -= counts[-1]
    if left or counts[0] == layout.ranks:  # ranks on the CPU have one node too
        return layout
    if (size := math.gcd(*counts)) == layout.tensor:
        raise SetupError(
            f"shard_weights keeps a copy of the weights in equal groups within a node, but the ranks would "
            f"fall {' + '.join(str(count) for count in counts if count)} on the nodes; "
            "set it to false, or choose a number of ranks that fills the nodes evenly"
        )
    return replace(layout, ranks_per_copy=size)


def as_placed(layout: ParallelLayout, ranks_by_node: Iterable[int]) -> ParallelLayout:
    """Once Ray has placed the ranks. A copy may have more ranks than memory was planned for, but no fewer."""
    size = math.gcd(*ranks_by_node)
    if not layout.shard_weights or size % (layout.ranks_per_copy or layout.ranks):
        return layout
    return replace(layout, ranks_per_copy=size % layout.ranks)
