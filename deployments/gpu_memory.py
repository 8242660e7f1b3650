"""Refuses a placement under which the weights alone overflow a GPU, before they are downloaded."""

from collections.abc import Sequence

from deployments.catalog import Model
from deployments.hardware import Node
from deployments.placement import Placement
from models.errors import SetupError


def check_weights_fit(model: Model, placed: Placement, nodes: Sequence[Node] | None) -> None:
    """Only for families with fixed weights: `quant` makes the others' size a guess."""
    settings, gpu = model.settings, max((node.gpu_gib or 0 for node in nodes or ()), default=0)
    if not gpu or not model.card.fixed_weights or settings.offload == "sequential":
        return

    def gib(stage: str, ranks: int = settings.sequence_parallel) -> float:
        size = model.family.weight_bytes(stage, ranks, model.load_options(on_gpu=True).dtype)
        return (size or 0) / 2**30 if getattr(placed, stage) else 0

    rank, text, has = gib("denoiser"), gib("text_encoder"), f"but the largest GPU has {gpu:.0f}"
    if rank > gpu:
        fitting = [degree for degree in model.card.sequence_degrees if gib("denoiser", degree) < gpu]
        more = f"sequence_parallel {fitting[0]} or more, or " if fitting else ""
        raise SetupError(
            f"a rank of {model.name} holds {rank:.0f} GiB of weights, {has}; use {more}offload: sequential"
        )
    otherwise = "0 to run it on the CPU, or use offload: sequential"
    if text > gpu:
        raise SetupError(
            f"the text encoder of {model.name} holds {text:.0f} GiB, {has}; "
            f"set gpus.text_encoder to {otherwise}"
        )
    if placed.text_encoder + placed.denoiser <= 1 and text + rank > gpu:
        raise SetupError(
            f"gpus: the text encoder of {model.name} ({text:.0f} GiB) would share a GPU with a rank "
            f"({rank:.0f} GiB), {has}; set gpus.text_encoder to 1 with a GPU to spare, or to {otherwise}"
        )
