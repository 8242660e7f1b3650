"""The parallel layouts that are worth trying on some nodes, and the config that each of them needs."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from deployments.planning.placement import SHARED_RANK_AMONG_NODES, check_layout
from deployments.planning.served_models import ServedModel
from deployments.settings.model import MAX_RING, MAX_SHARDS, GpuShares, check_settings
from models.errors import SetupError
from models.parallel.layout import ParallelLayout
from models.spec.card import Card

# With these shares up to five small stages fit beside a rank, so that ranks can have every GPU.
SMALL_SHARE = 0.01
BESIDE_RANKS = GpuShares(text_encoder=SMALL_SHARE, denoiser=SHARED_RANK_AMONG_NODES, vae_decoder=SMALL_SHARE)


def candidates(model: ServedModel, gpus: Sequence[int]) -> Iterator[ParallelLayout]:
    """Unsharded layouts that the model and its other keys allow. `gpus` is the count on each node."""
    card = model.card
    for cfg, sequence, tensor in itertools.product(
        card.cfg_degrees, card.sequence_degrees, card.tensor_degrees
    ):
        for ring in _ring_degrees(cfg, sequence * tensor, gpus):
            layout = ParallelLayout(cfg, sequence, ring, tensor)
            settings = model.settings.model_copy(update=layout.as_settings())
            try:
                check_layout(settings, card)
                check_settings(settings, card)
            except SetupError:
                continue
            yield layout


def _ring_degrees(cfg: int, together: int, gpus: Sequence[int]) -> list[int]:
    """Any that fits in one node, and those that fill several. `together` ranks must share a node."""
    within = range(1, max(gpus) // (cfg * together) + 1)
    if any(count % together for count in gpus):  # Ray fills each node in turn, so it would part a group
        return list(within)
    filled = itertools.accumulate(sorted(gpus, reverse=True))
    return sorted({*within, *(min(count // (cfg * together), MAX_RING) for count in filled)} - {0})


def with_sharding(layout: ParallelLayout, card: Card, gpus: Sequence[int]) -> list[ParallelLayout]:
    """A model that cannot split its tokens can have ranks that only hold shards. The fewest come first."""
    if layout.ranks > 1:
        return [replace(layout, shard_weights=True)]
    most = 1 if card.splits_tokens else min(max(gpus), MAX_SHARDS)
    return [replace(layout, shard_weights=True, repeat=ranks) for ranks in range(2, most + 1)]


def most_replicas(layout: ParallelLayout, gpus: Sequence[int]) -> int:
    """By the count of GPUs alone. The other stages may need some of them."""
    return sum(count // layout.ranks for count in gpus) or sum(gpus) // layout.ranks


def packed(layout: ParallelLayout, gpus: Sequence[int]) -> list[int]:
    """Each rank's node, if a replica has the largest nodes to itself."""
    counts = sorted(gpus, reverse=True)
    return [node for node, count in enumerate(counts) for _ in range(count)][: layout.ranks]


def with_replicas(block: Mapping[str, Any], count: int) -> dict[str, Any]:
    """A deployment's block in the config, with this many replicas."""
    if (scaling := block.get("autoscaling_config")) is None:
        return {**block, "num_replicas": count}
    others = {key: value for key, value in scaling.items() if key != "initial_replicas"}
    return {**block, "autoscaling_config": others | {"min_replicas": count, "max_replicas": count}}
