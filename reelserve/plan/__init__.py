"""`reelserve plan`: predicts each process's GPU and memory for a config, without Ray or weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from deployments.planning.hardware import Node
from deployments.planning.host_memory import spare_host_bytes
from deployments.planning.placement import Placement, check_span
from deployments.planning.served_models import ServedModel
from deployments.planning.served_vlms import ServedVlm
from deployments.planning.service_plan import ServicePlan, plan_service
from deployments.settings.service import Settings
from models.errors import SetupError
from models.memory.plan import DoesNotFit
from models.memory.stage import GIB
from models.parallel.layout import ParallelLayout
from reelserve.config import Config, application, settings_of
from reelserve.plan.layout import CPU, Gpu, Layout, Process, Weights
from reelserve.plan.peaks import size_gpu, size_stage, size_vlm
from reelserve.plan.scheduling import ColocatedGroup, schedule_largest_first, unschedulable_in_worst_order

Blocks = Mapping[str, Mapping[str, Any]]  # Serve's own settings, by deployment
_IGNORED_LIMITS: tuple[dict[str, Any], ...] = ({}, {"host_gib": None}, {"host_gib": None, "gpu_gib": None})


def lay_out(config: Config, hardware: Sequence[Node]) -> Layout:
    """Raises `SetupError` for what would stop the start-up. A lack of memory is among the `problems`."""
    settings, blocks = settings_of(config), deployment_blocks(config)
    short: DoesNotFit | None = None
    # What does not fit is laid out again as if that memory were no limit, to show what it would take.
    for ignored in _IGNORED_LIMITS:
        try:
            layout = _lay_out(settings, blocks, [replace(node, **ignored) for node in hardware])
            break
        except DoesNotFit as error:
            short = short or error
            if any(model.source == "auto" for model in settings.models):
                raise
    for gpu in layout.gpus:
        gpu.gib = next(node.gpu_gib for node in hardware if node.id == gpu.node)
    if short:
        layout.add_memory_problem(str(short))
    return layout


def deployment_blocks(config: Config) -> dict[str, Mapping[str, Any]]:
    return {block["name"]: block for block in application(config).get("deployments") or []}


def _lay_out(settings: Settings, blocks: Blocks, hardware: Sequence[Node]) -> Layout:
    if _size_unknown(settings, hardware) and any(model.source == "auto" for model in settings.models):
        raise SetupError("source: auto goes by the GPUs' memory; give --gpu-memory")
    planned = plan_service(settings, None if settings.wait_for_resources else hardware)
    return arrange(settings, planned, blocks, hardware)


def _size_unknown(settings: Settings, hardware: Sequence[Node]) -> bool:
    return not settings.wait_for_resources and any(node.gpus and node.gpu_gib is None for node in hardware)


def arrange(settings: Settings, planned: ServicePlan, blocks: Blocks, hardware: Sequence[Node]) -> Layout:
    """Puts the replicas of a planned service on the GPUs, and adds up their memory."""
    (served, vlms), size_unknown = planned, _size_unknown(settings, hardware)
    largest_node = max(node.gpus for node in hardware)
    groups = [
        group for model, placed in served for group in _stage_groups(model, placed, blocks, largest_node)
    ]
    groups += [
        group for vlm in vlms for group in _vlm_groups(vlm, blocks.get(vlm.deployment, {}), size_unknown)
    ]
    processes = [process for group in groups for process in group.processes]
    valid = list(dict.fromkeys([*(p.deployment for p in processes), *([] if vlms else ["Vlm"]), "Ingress"]))
    if unknown := [name for name in blocks if name not in valid]:
        raise SetupError(f"deployments: there is no {unknown[0]}; valid: {', '.join(valid)}")
    gpus = [
        Gpu(f"node {node.id} gpu {index}" if len(hardware) > 1 else f"gpu {index}", node.id, node.gpu_gib)
        for node in hardware
        for index in range(node.gpus)
    ]
    reasons = [model.reason for model, _ in served] + [vlm.reason for vlm in vlms if not size_unknown]
    layout = Layout(processes, gpus, list(filter(None, reasons)))
    for model, _ in served:
        name = model.stages["denoiser"].name
        layout.parallel[name] = model.layout.as_settings()
        if model.layout.ranks > 1:
            layout.notes.append(_describe_ranks(name, model.layout))

    stranded = unschedulable_in_worst_order(groups, gpus)
    schedule_largest_first(groups, gpus)
    _check_scheduling(layout, stranded, settings.wait_for_resources)
    for model, _ in served:
        for stage in model.stages:
            size_stage(layout, model, stage, hardware)
    for vlm in vlms:
        size_vlm(layout, vlm)
    _check_gpu_memory(layout)
    _check_host_memory(layout, hardware)
    return layout


def _describe_ranks(name: str, layout: ParallelLayout) -> str:
    degrees = " x ".join(f"{key} {degree}" for key, degree in layout.degrees.items() if degree > 1)
    sharing = layout.weight_shards * layout.tensor
    sharded = f"every {sharing} share one copy of the weights" if layout.shard_weights else ""
    return f"A {name} replica has {layout.ranks} ranks: {', and '.join(filter(None, (degrees, sharded)))}"


def _stage_groups(
    model: ServedModel, placed: Placement, blocks: Blocks, largest_node: int
) -> Iterator[ColocatedGroup]:
    settings = model.settings
    check_span(settings, placed.denoiser, largest_node)
    for stage, setup in model.stages.items():
        name, share, dtype = setup.name, getattr(placed, stage), setup.options.dtype
        block = blocks.get(name, {})
        size = model.family.weight_bytes(stage, settings.parallel.token_shards, dtype)
        # Without headers to read, the config files tell. The estimate also knows of replaced components,
        # and of a rank's share.
        divided = stage == "denoiser" and (model.layout.shard_weights or model.layout.tensor > 1)
        if (size is None or settings.components or divided) and setup.memory:
            size = setup.memory.weights
        weights = Weights(size, "at most" if settings.quant else "")
        ranks = model.processes(stage) if stage == "denoiser" else 1
        sizes = ranks, settings.parallel.ranks_on_one_node, 1
        together = next((size for size in sizes if size <= largest_node), ranks)
        share = share if stage == "denoiser" else _share(block, share)
        for replica in _replicas(name, block, settings.vae_parallel if stage == "vae_decoder" else 1):
            names = [f"{replica} rank {rank}" for rank in range(ranks)] if ranks > 1 else [replica]
            processes = [Process(each, name, model.name, share, dtype, weights) for each in names]
            for start in range(0, ranks, together):
                yield ColocatedGroup(processes[start : start + together], block.get("max_replicas_per_node"))


def _vlm_groups(vlm: ServedVlm, block: Mapping[str, Any], size_unknown: bool) -> Iterator[ColocatedGroup]:
    model, size = "unknown", None
    if not (size_unknown and vlm.gpus and vlm.settings.source == "auto"):
        model, size = vlm.name, vlm.memory.weights if vlm.memory else None
    for name in _replicas(vlm.deployment, block, 1):
        process = Process(name, vlm.deployment, model, _share(block, vlm.gpus), vlm.dtype, Weights(size))
        yield ColocatedGroup([process], block.get("max_replicas_per_node"))


def _replicas(name: str, block: Mapping[str, Any], usual: int) -> list[str]:
    """Names the replicas at start-up. A stage that starts with none still needs room for one."""
    scaling = block.get("autoscaling_config") or {}
    count = scaling.get("initial_replicas") or scaling.get("min_replicas", 1) if scaling else usual
    if isinstance(block.get("num_replicas"), int):
        count = block["num_replicas"]
    return [f"{name} #{k + 1}" for k in range(count)] if count > 1 else [name]


def _share(block: Mapping[str, Any], ours: float) -> float:
    """The share of a GPU. A config's `ray_actor_options` replace ours entirely."""
    return (block["ray_actor_options"].get("num_gpus") or 0) if block.get("ray_actor_options") else ours


def _check_scheduling(layout: Layout, stranded: Sequence[Process], more_may_come: bool) -> None:
    if unscheduled := ", ".join(process.name for process in layout.processes if process.device is None):
        if more_may_come:
            layout.notes.append(f"These wait for more nodes, which --gpus can describe: {unscheduled}")
        else:
            layout.problems.append(
                f"no GPU has room for {unscheduled}: lower the replicas or the shares in gpus"
            )
    elif stranded:
        warning = f"if the small stages start first, no GPU is left for {', '.join(p.name for p in stranded)}"
        if more_may_come and all(process.share == 1 for process in stranded):
            layout.notes.append(f"They may wait for another node: {warning}")
        else:
            layout.problems.append(f"{warning}; make all their shares together fit beside one rank's")


def _check_gpu_memory(layout: Layout) -> None:
    for gpu in layout.gpus:
        size_gpu(gpu, [process for process in layout.processes if process.device == gpu.name])
        if gpu.peak_gib and gpu.usable_gib and gpu.peak_gib > gpu.usable_gib:
            layout.add_memory_problem(
                f"{gpu.name} would hold {gpu.peak_gib:.1f} GiB but has {gpu.usable_gib:.1f} after the "
                "margin: lower the replicas, or use offload: auto"
            )
        elif gpu.takes_turns:
            layout.notes.append(
                f"The stages on {gpu.name} take turns, because their peaks do not fit together"
            )
    if host := sum(process.host_gib or 0 for process in layout.processes):
        layout.notes.append(f"Weights and paused runs take {host:.1f} GiB of host memory")
    if unknown := [process.name for process in layout.processes if process.peak_gib is None]:
        layout.notes.append(f"The files do not tell the memory of {', '.join(unknown)}, so it is left out")


def _check_host_memory(layout: Layout, hardware: Sequence[Node]) -> None:
    """Counts every replica. The builder counts only one for each deployment."""
    for node in hardware:
        devices = {gpu.name for gpu in layout.gpus if gpu.node == node.id} | (
            {CPU} if len(hardware) == 1 else set()
        )
        held = {p.name: int((p.host_gib or 0) * GIB) for p in layout.processes if p.device in devices}
        try:
            spare_host_bytes(held, [node])
        except DoesNotFit as error:
            layout.add_memory_problem(f"{error}; lower the replicas, or use quant")
