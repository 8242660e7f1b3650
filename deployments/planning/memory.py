"""Plans each stage's memory: which GPU it uses, how it offloads, and the budget that limits requests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from deployments.generation.resolve import resolve
from deployments.generation.tasks import placeholder_inputs
from deployments.planning.gpu_sharing import StageOnGpu, memory_plan, spread
from deployments.planning.hardware import Node, smallest_gpu_bytes
from deployments.planning.host_memory import HostTooSmall, held_on_host, paused_bytes, spare_host_bytes
from deployments.planning.placement import Placement
from deployments.planning.served_models import ServedModel, deployment_names
from deployments.planning.served_vlms import ANY_REQUEST, ServedVlm
from deployments.planning.sharding import on_nodes
from deployments.planning.stage_setup import StageSetup
from models.families.protocol import can_pause
from models.memory.layouts import denoiser_memory
from models.memory.plan import STAGES, MemoryDemand, MemoryPlan, demand_of, unknown_demand
from models.memory.stage import GIB, Budget
from models.spec import Spec

PlacedModels = list[tuple[ServedModel, Placement]]
# A model this small runs about as well on the CPU, so it may fall back to it when a GPU is unusable.
MINIATURE_BYTES = GIB


def plan_memory(
    served: PlacedModels, vlms: Sequence[ServedVlm], nodes: Sequence[Node] | None, *, real_gpus: bool
) -> tuple[PlacedModels, list[ServedVlm]]:
    """Fills in each model's `stages` and each VLM's `gpu_offset`. Raises `DoesNotFit`."""
    served = [
        (_with_stages(model, placed, len(served), nodes, real_gpus), placed) for model, placed in served
    ]
    gpu_stages = [gpu_stage for model, placed in served for gpu_stage in _stages_on_gpus(model, placed)]
    gpu_stages += [_vlm_on_gpu(vlm) for vlm in vlms if vlm.gpus]
    moved, models = spread(gpu_stages, nodes), [model for model, _ in served]
    spread_over = 1 + max((s.offset for s in moved), default=0)
    gpu_bytes = smallest_gpu_bytes(nodes)

    def offsets(name: str) -> tuple[int, ...]:
        return tuple(s.offset for s in moved if s.demand.name == name) or (0,)

    def apply(plan: MemoryPlan) -> None:
        if gpu_bytes:
            plan.allowances(gpu_bytes)  # refuses a VLM that is too large as well
        shared: dict[str, Any] = {"plan": plan, "gpu_bytes": gpu_bytes, "spread_over": spread_over}
        shared["packed_plan"] = memory_plan(gpu_stages) if nodes is None else plan
        for model in models:
            for stage, setup in model.stages.items():
                model.stages[stage] = replace(setup, gpu_offsets=offsets(setup.name), **shared)
        _budget_host(models, vlms, nodes)

    try:
        apply(memory_plan(moved))
    except HostTooSmall:
        apply(memory_plan(moved, spare_host=True))
    for model in models:
        model.plan_for(model.stages)
    return served, [replace(v, gpu_offset=offsets(v.deployment)[0], spread_over=spread_over) for v in vlms]


def default_spec(model: ServedModel, task: str | None = None) -> Spec:
    inputs = placeholder_inputs(model.card, task or model.card.tasks[0])
    return resolve(model, {"prompt": "a", "seed": 0, **inputs}).spec


def _with_stages(
    model: ServedModel, placed: Placement, models: int, nodes: Sequence[Node] | None, real_gpus: bool
) -> ServedModel:
    layout, stages = model.settings.parallel, {}
    layout = on_nodes(layout, nodes) if placed.denoiser else layout
    for stage, name in deployment_names(model.name, models).items():
        share = getattr(placed, stage)
        options = replace(model.load_options(real_gpus and share > 0, nodes), shares_gpu=0 < share < 1)
        if stage == "denoiser":
            memory = denoiser_memory(model.family, options, layout)
        else:
            memory = model.family.memory(stage, options, layout.cfg, layout.token_shards)
        stages[stage] = StageSetup(name, options, memory, share=share)
    miniature = (
        sum(s.memory.weights if s.memory else MINIATURE_BYTES for s in stages.values()) < MINIATURE_BYTES
    )
    stages = {stage: replace(setup, may_use_cpu=miniature) for stage, setup in stages.items()}
    if can_pause(model.family):
        stages["denoiser"] = replace(stages["denoiser"], paused_bytes=paused_bytes(default_spec(model)))
    return replace(model, stages=stages, stage_options={}, layout=layout)


def _stages_on_gpus(model: ServedModel, placed: Placement) -> list[StageOnGpu]:
    asked, gpu_stages = model.settings.gpus, []
    # Tasks with more inputs are not planned for: each such request is checked against the stages' budgets.
    specs = [default_spec(model, task) for task in model.card.tasks if task in (model.card.tasks[0], "i2v")]
    for stage in STAGES:
        setup = model.stages[stage]
        if setup.options.device == "cpu":
            continue
        demand = unknown_demand(setup.name, stage, specs[0])
        if memory := setup.memory:
            heaviest = max(specs, key=memory.peak)  # the default size must fit with a picture too
            demand = demand_of(setup.name, stage, memory, heaviest, setup.options)
        auto, count = getattr(asked, stage, None) is None, model.processes(stage)
        if stage == "denoiser":
            gpu_stages.append(StageOnGpu(demand, placed.denoiser, auto, ranks=count))
        else:
            gpu_stages += [StageOnGpu(demand, getattr(placed, stage), auto)] * count
    return gpu_stages


def _vlm_on_gpu(vlm: ServedVlm) -> StageOnGpu:
    demand = unknown_demand(vlm.deployment, "vlm", ANY_REQUEST)
    if vlm.memory:
        demand = MemoryDemand(vlm.deployment, "vlm", vlm.memory, ANY_REQUEST, offload="none")
    return StageOnGpu(demand, vlm.gpus, auto=vlm.settings.gpus is None)


def _budget_host(
    models: Sequence[ServedModel], vlms: Sequence[ServedVlm], nodes: Sequence[Node] | None
) -> None:
    """Refuses weights that host memory cannot hold. What is left is the budget of the stages on the CPU."""
    most_gpus = max((node.gpus for node in nodes or ()), default=0)
    held = {vlm.deployment: vlm.memory.weights for vlm in vlms if vlm.memory and not vlm.gpus}
    offloaded = {}
    for model in models:
        for stage, setup in model.stages.items():
            count, each = model.processes(stage), held_on_host(setup.memory, setup.load_options())
            if setup.options.device == "cuda":
                offloaded[setup.name] = min(count, most_gpus or count) * each + setup.paused_bytes
            else:
                held[setup.name] = count * each + setup.paused_bytes
    spare_host_bytes(offloaded, [node for node in nodes or () if node.gpus])
    if (spare := spare_host_bytes(held | offloaded, nodes)) is None:
        return
    for model in models:
        for stage, setup in model.stages.items():
            if setup.options.device == "cpu" and setup.memory:
                budget = Budget(setup.memory.weights + spare // model.processes(stage), setup.memory)
                model.stages[stage] = replace(setup, options=replace(setup.options, budget=budget))


def describe_choices(stages: Mapping[str, StageSetup]) -> str | None:
    """What `auto` chose for a model's memory, as a sentence. None if it had nothing to choose."""
    given = {stage: allowance for stage, setup in stages.items() if (allowance := setup.allowance())}
    if not given:
        return None
    chosen = []
    for stage, allowance in given.items():
        setup, choice = stages[stage], allowance.choice
        if setup.options.offload == "auto":
            chosen.append(f"offload: {choice.offload} for {setup.name}")
        if choice.tiled and setup.options.vae_tiling is None:
            chosen.append("vae_tiling at the default size")
    size = next(iter(stages.values())).gpu_bytes or 0
    return f"for GPUs of {size / GIB:.0f} GiB, auto chose {', '.join(chosen)}" if chosen else None
