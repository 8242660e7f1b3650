"""Decides what fraction of a GPU (Ray's `num_gpus`, here a share) each stage asks for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from deployments.planning.hardware import Node
from deployments.settings.model import GpuShares, ModelSettings
from models.errors import SetupError
from models.parallel.layout import ParallelLayout
from models.spec.card import Card

# Ray's CPUs are bookkeeping, not a limit. A small share lets all stages start on two cores.
CPU_SHARE = 0.05
# A rank's share when small stages must fit beside it. Over a half, because NCCL refuses two ranks on a GPU.
SHARED_RANK = 0.55
# Ray picks a node by the sum of its free shares. If ranks asked for less than this, it would keep picking
# a node with too few GPUs, and the group would never start.
SHARED_RANK_AMONG_NODES = 0.95


@dataclass(frozen=True)
class Placement:
    text_encoder: float = 0
    denoiser: float = 0  # per rank
    vae_decoder: float = 0
    one_node: bool = True  # whether a node can hold the denoiser's whole group
    ranks_per_bundle: int = 1  # so many ranks are reserved together, and so share a node


@dataclass(frozen=True)
class SharePlan:
    models: list[Placement]
    small_share: float = 0  # what `auto` gives each stage other than a denoiser
    free: tuple[float, ...] = ()  # what the models' stages leave of each GPU


def check_layout(model: ModelSettings, card: Card) -> None:
    valid_degrees = {
        "cfg_parallel": card.cfg_degrees,
        "sequence_parallel": card.sequence_degrees,
        "ring_parallel": (model.ring_parallel,) if card.splits_tokens else (1,),
        "tensor_parallel": card.tensor_degrees,
    }
    for key, degree in model.parallel.degrees.items():
        if degree not in (valid := valid_degrees[key]):
            message = f"{key}: {degree} does not suit {model.source}; valid: {', '.join(map(str, valid))}"
            if key == "sequence_parallel" and card.splits_tokens:
                message += ". ring_parallel splits the tokens over any number of ranks"
            raise SetupError(message)
    by_heads = model.sequence_parallel * model.tensor_parallel  # both divide the heads
    if model.sequence_parallel > 1 and by_heads not in card.sequence_degrees:
        valid = tuple(n for n in card.sequence_degrees if n * model.tensor_parallel in card.sequence_degrees)
        raise SetupError(
            f"sequence_parallel {model.sequence_parallel} x tensor_parallel {model.tensor_parallel} does not "
            f"divide the attention heads of {model.source}; valid sequence_parallel: "
            f"{', '.join(map(str, valid))}. ring_parallel splits the tokens over any number of ranks"
        )


def check_span(model: ModelSettings, rank_share: float, largest_node: float) -> None:
    if model.parallel.ranks > largest_node > 0 and 0 < rank_share < SHARED_RANK_AMONG_NODES:
        raise SetupError(f"gpus.denoiser: for ranks on several nodes, valid: {SHARED_RANK_AMONG_NODES} to 1")


def split_warning(layout: ParallelLayout, ranks_by_node: Sequence[int]) -> str | None:
    """Ray may part ranks that have a bundle each. That is slow, but gives the same result."""
    if not any(count % layout.ranks_on_one_node for count in ranks_by_node):
        return None
    return (
        f"Ray put {' + '.join(map(str, ranks_by_node))} ranks on the nodes, so a group of "
        f"{layout.ranks_on_one_node} that exchanges in every block now does so over the network. Choose a "
        "sequence_parallel x tensor_parallel that divides a node's GPUs, and ring_parallel for the rest"
    )


def plan(
    models: Sequence[tuple[ModelSettings, Card]], nodes: Sequence[Node] | None, other_stages: int = 0
) -> SharePlan:
    """`nodes` is None with `wait_for_resources`. `other_stages` is the number of VLMs."""
    for model, card in models:
        check_layout(model, card)
    small_stages = sum(1 + model.vae_parallel for model, _ in models) + other_stages
    if nodes is None:
        small = _share(1, math.ceil(small_stages / len(models)))
        # The nodes may turn out smaller than a group. Ray still keeps it on one where it can.
        placements = [_placement(model, 1, small) for model, _ in models]
        spanning = [
            replace(placed, one_node=not placed.denoiser or model.parallel.ranks == 1)
            for (model, _), placed in zip(models, placements, strict=True)
        ]
        return SharePlan(spanning, small)

    gpus = {node.id: node.gpus for node in nodes if node.gpus}
    largest = max(gpus.values(), default=0)
    on_gpus = [(model, card) for model, card in models if _asked(model).denoiser != 0]
    for model, card in on_gpus if gpus else ():
        if not _take(dict(gpus), model.parallel, largest):
            raise SetupError(_too_large(model.parallel, card, gpus))

    def ranks_fit(room: int) -> bool:
        """Whether the ranks fit even if the other stages start first and take `room` GPUs a node."""
        free = {node: max(0, count - room) for node, count in gpus.items()}
        layouts = sorted((model.parallel for model, _ in on_gpus), key=lambda layout: -layout.ranks)
        return all(_take(free, layout, largest) for layout in layouts)

    shared = SHARED_RANK if len(gpus) == 1 else SHARED_RANK_AMONG_NODES
    if not gpus:
        rank, small = 0.0, 0.0
    elif room := max(filter(ranks_fit, range(min(len(models), largest) + 1)), default=0):
        rank, small = 1.0, _share(1, math.ceil(small_stages / room))  # Ray packs fractions tightly in a node
    elif ranks_fit(0):
        rank, small = shared, _share(1 - shared, small_stages)
    else:  # more ranks than GPUs: the models of one rank share like any other stage
        rank = small = _share(1 - shared, small_stages + len(models))

    placements = [
        _placement(model, max(rank, shared) if rank and model.parallel.ranks > 1 else rank, small, largest)
        for model, _ in models
    ]
    free = _check_total([model for model, _ in models], placements, sum(node.gpus for node in nodes))
    return SharePlan(placements, small, tuple(free))


def _asked(model: ModelSettings) -> GpuShares:
    return model.gpus or GpuShares()


def _share(total: float, parts: int) -> float:
    return math.floor(round(total * 1000) / parts) / 1000 or 0.0001  # the smallest share that Ray accepts


def _placement(model: ModelSettings, rank: float, small: float, largest_node: float = math.inf) -> Placement:
    auto = {"text_encoder": small, "denoiser": rank, "vae_decoder": small}
    shares = auto | _asked(model).model_dump(exclude_none=True)
    if model.parallel.ranks > 1 and 0 < shares["denoiser"] <= 0.5:
        raise SetupError("gpus.denoiser: every rank needs a GPU of its own; valid: 0, or above 0.5 up to 1")
    check_span(model, shares["denoiser"], largest_node)
    one_node = not shares["denoiser"] or model.parallel.ranks <= largest_node
    # Ray takes a bundle of several GPUs only if they are whole.
    together = model.parallel.ranks_on_one_node if not one_node and shares["denoiser"] == 1 else 1
    return Placement(**shares, one_node=one_node, ranks_per_bundle=together)


def _take(free: dict[str, int], layout: ParallelLayout, largest_node: int) -> bool:
    """Takes a GPU for each rank: all on one node if possible, else in the groups that must share a node."""
    size = layout.ranks if layout.ranks <= largest_node else layout.ranks_on_one_node
    for _ in range(layout.ranks // size):
        fitting = [node for node, count in free.items() if count >= size]
        if not fitting:
            return False
        free[min(fitting, key=free.__getitem__)] -= size
    return True


def _too_large(layout: ParallelLayout, card: Card, gpus: dict[str, int]) -> str:
    if layout.repeat > 1:
        return (
            f"shard_weights: {layout.repeat} needs that many GPUs on one node, but the cluster's nodes have "
            f"{', '.join(map(str, gpus.values()))}"
        )
    valid = [
        f"{cfg}x{sequence}"
        for cfg in card.cfg_degrees
        for sequence in card.sequence_degrees
        if _take(dict(gpus), replace(layout, cfg=cfg, sequence=sequence), max(gpus.values()))
    ]
    others = [f"{key} {degree}" for key, degree in list(layout.degrees.items())[2:] if degree > 1]
    asked = " x ".join([f"cfg_parallel {layout.cfg}", f"sequence_parallel {layout.sequence}", *others])
    advice = f"valid here: {', '.join(valid)}"
    if others:
        advice = f"lower {' or '.join(others)}" + (
            f", or set the first two to {', '.join(valid)}" if valid else ""
        )
    return (
        f"{asked} needs {layout.ranks} GPUs, {layout.ranks_on_one_node} to a node, but the cluster's nodes "
        f"have {', '.join(map(str, gpus.values()))}; {advice}. "
        "On an autoscaled cluster, set wait_for_resources"
    )


def _check_total(models: Sequence[ModelSettings], placements: Sequence[Placement], gpus: int) -> list[float]:
    shares = []
    for model, placed in zip(models, placements, strict=True):
        shares += [placed.text_encoder, *[placed.denoiser] * model.parallel.ranks]
        shares += [placed.vae_decoder] * model.vae_parallel
    free = [1.0] * gpus
    for share in sorted(filter(None, shares), reverse=True):
        if not take_share(free, share):
            raise SetupError(
                f"gpus: the shares {', '.join(f'{s:g}' for s in shares if s)} do not fit on the cluster's "
                f"{gpus} GPUs; lower them or the number of ranks, use auto, or set "
                "wait_for_resources"
            )
    return free


def take_share(free: list[float], share: float) -> bool:
    """Takes `share` from the first GPU that has that much free. False if none has."""
    for index, left in enumerate(free):
        if left >= share - 1e-9:
            free[index] -= share
            return True
    return False
