"""Where a config's processes would land and what they would hold, without Ray and without weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deployments import placement
from deployments.catalog import Model, deployment_suffix
from deployments.hardware import Node
from deployments.lineup import line_up
from deployments.vlm_catalog import VlmModel
from models.checkpoint import Checkpoint
from models.errors import SetupError
from models.weights import component_bytes
from reelserve.config import Config, application, settings_of

STAGES = {"text_encoder": "TextEncoder", "denoiser": "Denoiser", "vae_decoder": "VaeDecoder"}
CPU = "cpu"


@dataclass(frozen=True)
class Weights:
    bytes: int | None  # None is unknown
    bound: str = ""  # "at most" under quant or offload, "at least" in a sum that lacks a part


@dataclass
class Process:
    name: str
    deployment: str
    model: str
    share: float  # of a GPU
    dtype: str
    weights: Weights
    device: str | None = None  # None if no GPU has room


@dataclass
class Gpu:
    name: str
    node: str
    gib: float | None
    free: float = 1
    weights: Weights = Weights(0)


@dataclass
class Layout:
    processes: list[Process]
    gpus: list[Gpu]
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def lay_out(config: Config, hardware: Sequence[Node]) -> Layout:
    """Raises `SetupError` for what would stop the start-up."""
    settings = settings_of(config)
    nodes = None if settings.wait_for_resources else hardware
    size_unknown = any(node.gpus and node.gpu_gib is None for node in nodes or ())
    if size_unknown and any(model.source == "auto" for model in settings.models):
        raise SetupError("source: auto goes by the GPUs' memory; give --gpu-memory")
    served, vlms = line_up(settings, nodes)
    blocks = {block["name"]: block for block in application(config).get("deployments") or []}

    groups: list[list[Process]] = []  # the processes of each share a node
    for model, placed in served:
        groups += _chain(model, placed, deployment_suffix(model.name) if len(served) > 1 else "", blocks)
    for vlm in vlms:
        name = "Vlm" + (deployment_suffix(vlm.name) if len(vlms) > 1 else "")
        groups += _vlm(vlm, name, blocks.get(name, {}), size_unknown)
    processes = [process for group in groups for process in group]
    valid = list(dict.fromkeys([*(p.deployment for p in processes), *([] if vlms else ["Vlm"]), "Ingress"]))
    if unknown := [name for name in blocks if name not in valid]:
        raise SetupError(f"deployments: there is no {unknown[0]}; valid: {', '.join(valid)}")

    gpus = [
        Gpu(f"node {node.id} gpu {index}" if len(hardware) > 1 else f"gpu {index}", node.id, node.gpu_gib)
        for node in hardware
        for index in range(node.gpus)
    ]
    for group in sorted(groups, key=lambda group: (-len(group), -group[0].share)):
        _seat(group, gpus)
    reasons = [model.reason for model, _ in served] + [vlm.reason for vlm in vlms if not size_unknown]
    return _judged(Layout(processes, gpus, list(filter(None, reasons))), settings.wait_for_resources)


def _chain(
    model: Model, placed: placement.Placement, suffix: str, blocks: Mapping[str, Mapping[str, Any]]
) -> Iterator[list[Process]]:
    settings = model.settings
    bound = "at most" if settings.quant or settings.offload != "none" else ""
    for stage, base in STAGES.items():
        name, share = base + suffix, getattr(placed, stage)
        block, dtype = blocks.get(name, {}), model.load_options(share > 0).dtype
        weights = Weights(model.family.weight_bytes(stage, settings.sequence_parallel, dtype), bound)
        ranks = settings.cfg_parallel * settings.sequence_parallel if stage == "denoiser" else 1
        together = ranks if placed.one_node else min(ranks, settings.sequence_parallel)
        share = share if stage == "denoiser" else _share(block, share)
        for replica in _replicas(name, block, settings.vae_parallel if stage == "vae_decoder" else 1):
            names = [f"{replica} rank {rank}" for rank in range(ranks)] if ranks > 1 else [replica]
            processes = [Process(each, name, model.name, share, dtype, weights) for each in names]
            yield from (processes[at : at + together] for at in range(0, ranks, together))


def _vlm(vlm: VlmModel, name: str, block: Mapping[str, Any], size_unknown: bool) -> list[list[Process]]:
    settings, model, size = vlm.settings, "unknown", None
    dtype = "fp32" if settings.dtype == "auto" and not vlm.gpus else settings.dtype
    if not (size_unknown and vlm.gpus and settings.source == "auto"):
        source = str(Path(vlm.source).resolve()) if Path(vlm.source).is_dir() else vlm.source
        model, size = vlm.name, component_bytes(Checkpoint(source, settings.revision), "", dtype)
    share = _share(block, vlm.gpus)
    return [[Process(each, name, model, share, dtype, Weights(size))] for each in _replicas(name, block, 1)]


def _replicas(name: str, block: Mapping[str, Any], usual: int) -> list[str]:
    """Those at the start. A stage that begins with none needs room for one."""
    scaling = block.get("autoscaling_config") or {}
    count = scaling.get("initial_replicas") or scaling.get("min_replicas", 1) if scaling else usual
    if isinstance(block.get("num_replicas"), int):
        count = block["num_replicas"]
    return [f"{name} #{k + 1}" for k in range(count)] if count > 1 else [name]


def _share(block: Mapping[str, Any], ours: float) -> float:
    """A block's `ray_actor_options` replace ours whole."""
    return (block["ray_actor_options"].get("num_gpus") or 0) if block.get("ray_actor_options") else ours


def _seat(group: list[Process], gpus: list[Gpu]) -> None:
    """On one node, and each on the fullest GPU that has room, as Ray packs fractions."""
    share = group[0].share
    if not share:
        for process in group:
            process.device = CPU
        return
    by_node: dict[str, list[Gpu]] = {}
    for gpu in sorted((gpu for gpu in gpus if gpu.free >= share - 1e-9), key=lambda gpu: gpu.free):
        by_node.setdefault(gpu.node, []).append(gpu)
    if fitting := [seats for seats in by_node.values() if len(seats) >= len(group)]:
        for process, gpu in zip(
            group, min(fitting, key=lambda seats: (seats[0].free, len(seats))), strict=False
        ):
            process.device, gpu.free = gpu.name, round(gpu.free - share, 6)


def _judged(layout: Layout, more_may_come: bool) -> Layout:
    for gpu in layout.gpus:
        gpu.weights = _sum([process.weights for process in layout.processes if process.device == gpu.name])
        held = (gpu.weights.bytes or 0) / 2**30
        if gpu.gib and held > gpu.gib and gpu.weights.bound != "at most":
            layout.problems.append(
                f"{gpu.name} would hold {held:.1f} GiB of weights but has {gpu.gib:.1f}: "
                "change gpus, or use offload or quant"
            )
    if unseated := ", ".join(process.name for process in layout.processes if process.device is None):
        if more_may_come:
            layout.notes.append(f"These wait for more nodes, which --gpus can describe: {unseated}")
        else:
            layout.problems.append(
                f"no GPU has room for {unseated}: lower the replicas or the shares in gpus"
            )
    if any(process.weights.bytes is None for process in layout.processes):
        layout.notes.append("Weights are unknown where a model's safetensors headers could not be read")
    layout.notes.append("Activations and LoRAs come on top of the weights, and their size is unknown")
    return layout


def _sum(parts: Sequence[Weights]) -> Weights:
    known = [part.bytes for part in parts if part.bytes is not None]
    reduced = any(part.bound for part in parts)
    if len(known) == len(parts):
        return Weights(sum(known), "at most" if reduced else "")
    return Weights(None) if reduced or not known else Weights(sum(known), "at least")
