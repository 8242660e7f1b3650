"""Applies each process's GPU offset after scheduling, and adds up the memory on each GPU."""

from collections import Counter
from collections.abc import Sequence

from deployments.planning.hardware import Node, smallest_gpu_bytes
from deployments.planning.host_memory import held_on_host
from deployments.planning.memory import default_spec
from deployments.planning.served_models import ServedModel
from deployments.planning.served_vlms import ServedVlm
from models.memory.plan import demand_of, usable_bytes
from models.memory.stage import GIB
from reelserve.plan.layout import CPU, Gpu, Layout, Process, Weights


def size_stage(layout: Layout, model: ServedModel, stage: str, hardware: Sequence[Node]) -> None:
    planned_setup, spec, gpu_bytes = model.stages[stage], default_spec(model), smallest_gpu_bytes(hardware)
    on_node: Counter[str] = Counter()
    for process in (process for process in layout.processes if process.deployment == planned_setup.name):
        setup, extra = planned_setup.with_share(process.share), False
        if gpu := _gpu_of(process, layout):
            setup = setup.on_node_with(len(_node_of(gpu, layout)))
        if gpu and (stage != "denoiser" or process.share <= 0.5):
            planned = len(setup.gpu_offsets)
            extra = on_node[gpu.node] >= planned
            _apply_gpu_offset(process, layout, setup.gpu_offsets[on_node[gpu.node] % planned])
            on_node[gpu.node] += 1
        options, memory = setup.load_options(gpu_bytes, extra=extra), setup.memory
        process.offload, process.vae_tiling = (
            options.offload,
            stage == "vae_decoder" and bool(options.vae_tiling),
        )
        if options.offload != "none":
            process.weights = Weights(process.weights.bytes, "at most")
        if memory is None:
            continue
        if budget := options.budget:
            process.vae_tiling = memory.can_tile and budget.uses_tiling(
                spec, options.offload, options.vae_tiling
            )
            process.peak_gib = _gib(budget.peak(spec, options.offload, options.vae_tiling))
        else:
            process.peak_gib = _gib(memory.peak(spec, options.offload, tiled=process.vae_tiling))
        process.idle_gib = _gib(demand_of(setup.name, stage, memory, spec, options).idle(options.offload))
        process.host_gib = _gib(held_on_host(memory, options) + setup.paused_bytes // model.processes(stage))


def size_vlm(layout: Layout, vlm: ServedVlm) -> None:
    for process in (process for process in layout.processes if process.deployment == vlm.deployment):
        gpu = _gpu_of(process, layout)
        if gpu and process.share == vlm.gpus and len(_node_of(gpu, layout)) >= vlm.spread_over:
            _apply_gpu_offset(process, layout, vlm.gpu_offset)
        if vlm.memory and process.weights.bytes is not None:
            process.peak_gib = process.idle_gib = _gib(vlm.peak_bytes)
            process.host_gib = _gib(vlm.memory.weights if process.device == CPU else 0)


def size_gpu(gpu: Gpu, processes: Sequence[Process]) -> None:
    """Its peak is that of the heaviest set of stages that turn-taking would let work together."""
    gpu.weights = Weights.sum([process.weights for process in processes])
    sized = [(p.idle_gib, p.peak_gib) for p in processes if p.idle_gib is not None and p.peak_gib is not None]
    if gpu.gib:
        gpu.usable_gib = _gib(usable_bytes(int(gpu.gib * GIB), len(processes)))
    if processes and not sized:
        return
    base, extras = sum(idle for idle, _ in sized), [peak - idle for idle, peak in sized]
    limit = gpu.usable_gib or base + sum(extras)
    totals = {base}
    for extra in extras:
        totals |= {round(total + extra, 3) for total in totals if total + extra <= limit + 1e-6}
    peak = max(*totals, base + max(extras, default=0))
    # Resident blocks fill a GPU exactly, so the rounded parts may add up to slightly more.
    gpu.peak_gib = round(limit if abs(peak - limit) < 0.01 else peak, 3)
    gpu.takes_turns = base + sum(extras) > gpu.peak_gib + 0.01


def _gpu_of(process: Process, layout: Layout) -> Gpu | None:
    return next((gpu for gpu in layout.gpus if gpu.name == process.device), None)


def _node_of(gpu: Gpu, layout: Layout) -> list[Gpu]:
    return [each for each in layout.gpus if each.node == gpu.node]


def _apply_gpu_offset(process: Process, layout: Layout, offset: int) -> None:
    if gpu := _gpu_of(process, layout):
        node = _node_of(gpu, layout)
        process.device = node[(node.index(gpu) + offset) % len(node)].name


def _gib(size: int) -> float:
    return round(size / GIB, 3)
