"""Chooses each stage's CPU offload and VAE tiling, so that the stages which share a GPU fit on it.

Stages whose peaks do not fit together run one at a time (gpu_semaphore.py). So a GPU is large enough if each
stage's peak fits next to the idle memory of the others.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from models.errors import SetupError
from models.loading.options import LoadOptions
from models.memory.stage import GIB, Budget, FixedActivations, StageMemory
from models.spec import Spec

if TYPE_CHECKING:
    from models.families.protocol import Family

STAGES = ("text_encoder", "denoiser", "vae_decoder")
# Fastest first; the last uses the least GPU memory.
OFFLOAD_MODES = ("none", "model", "sequential")
# The margin for what the estimates leave out. A share of the GPU goes to fragmentation, kernel workspaces and
# estimation error, and each process has a CUDA context.
MARGIN_SHARE, CONTEXT_BYTES = 0.08, int(0.6 * GIB)


class DoesNotFit(SetupError):
    """There is too little memory, whichever offload and tiling `auto` chooses."""


@dataclass(frozen=True)
class MemoryDemand:
    """The GPU memory that one process needs for the model's default request."""

    name: str  # the same for all replicas and ranks of a deployment
    stage: str
    memory: StageMemory
    spec: Spec
    offload: str = "auto"
    tiling: bool | None = None  # None lets the plan choose

    @property
    def offload_modes(self) -> tuple[str, ...]:
        """The offload modes that the plan may choose from, fastest first."""
        if self.offload != "auto":
            return (self.offload,)
        return OFFLOAD_MODES[:2] if self.stage == "vae_decoder" else OFFLOAD_MODES

    def idle(self, offload: str) -> int:
        """GPU memory held while another stage runs. It includes a denoiser's state between two steps."""
        state = self.memory.state(self.spec, 1, False) if self.memory.state else 0
        return state + (self.memory.weights if offload == "none" else 0)


def unknown_demand(name: str, stage: str, spec: Spec) -> MemoryDemand:
    """For a process whose size cannot be estimated. Its CUDA context is still counted."""
    return MemoryDemand(
        f"{name} (size unknown)", stage, StageMemory((), FixedActivations(0)), spec, offload="none"
    )


@dataclass(frozen=True)
class OffloadAndTiling:
    offload: str
    tiled: bool


@dataclass(frozen=True)
class Allowance:
    """What the plan gives one process: its offload and tiling, and its memory budget."""

    choice: OffloadAndTiling
    budget: Budget
    idle: int  # bytes that it holds while another stage runs
    alone: bool  # no other stage can be placed on its GPU

    def apply(self, options: LoadOptions) -> LoadOptions:
        offloaded = self.choice.offload != "none"
        return replace(
            options,
            offload=self.choice.offload,
            budget=self.budget,
            shares_gpu=options.shares_gpu or not self.alone,
            # Offload would swap the weights under a compiled graph.
            compile=False if offloaded else options.compile,
        )


def usable_bytes(gpu_bytes: int, processes: int) -> int:
    """The part of a GPU's memory that tensors may use, after the margin."""
    return int(gpu_bytes * (1 - MARGIN_SHARE)) - processes * CONTEXT_BYTES


@dataclass(frozen=True)
class MemoryPlan:
    """`gpus` lists each set of processes that may end up sharing a GPU. A process may be in several."""

    gpus: Sequence[Sequence[MemoryDemand]] = ()
    # Save host memory: keep weights on the GPU where they fit, even if the VAE must then tile.
    spare_host: bool = False
    _chosen: dict[int, dict[str, OffloadAndTiling]] = field(default_factory=dict, init=False, compare=False)

    @property
    def demands(self) -> dict[str, MemoryDemand]:
        return {demand.name: demand for gpu in self.gpus for demand in gpu}

    def allowances(self, gpu_bytes: int) -> dict[str, Allowance]:
        """Each process's allowance, by name. Raises `DoesNotFit`."""
        choices = self._chosen[gpu_bytes] = self._chosen.get(gpu_bytes) or self._choose(gpu_bytes)
        return {
            name: Allowance(
                choices[name],
                Budget(self._available_bytes(demand, choices, gpu_bytes), demand.memory),
                demand.idle(choices[name].offload),
                all(len(gpu) == 1 for gpu in self.gpus if demand in gpu),
            )
            for name, demand in self.demands.items()
        }

    def for_extra_replica(self, name: str, gpu_bytes: int) -> Allowance:
        """The allowance of a replica that autoscaling adds. Ray may place it on any of the planned GPUs."""
        demand, planned = self.demands[name], self.allowances(gpu_bytes)
        rooms, slacks = [], []
        for gpu in self.gpus:
            others = [(planned[other.name], other.spec) for other in gpu]
            rooms.append(usable_bytes(gpu_bytes, len(gpu) + 1) - sum(given.idle for given, _ in others))
            busiest = max(g.budget.peak(spec, g.choice.offload, None) - g.idle for g, spec in others)
            slacks.append(rooms[-1] - busiest)
        budget = Budget(min(rooms), demand.memory)
        fitting = (
            mode
            for mode in demand.offload_modes
            if budget.fits(demand.spec, mode, demand.tiling)
            and (mode != "none" or demand.idle(mode) <= min(slacks))
        )
        mode = next(fitting, demand.offload_modes[-1])
        tiled = budget.uses_tiling(demand.spec, mode, demand.tiling)
        return Allowance(OffloadAndTiling(mode, tiled), budget, demand.idle(mode), alone=False)

    def _choose(self, gpu_bytes: int) -> dict[str, OffloadAndTiling]:
        """Starts with full offload and tiling, then removes them one by one as long as everything fits."""
        demands = self.demands.values()
        choices = {
            d.name: OffloadAndTiling(d.offload_modes[-1], d.memory.can_tile and d.tiling is not False)
            for d in demands
        }
        if short := self._short_of_memory(choices, gpu_bytes):
            raise DoesNotFit(self._explain(short, choices, gpu_bytes))

        def adopt(demand: MemoryDemand, candidates: Sequence[OffloadAndTiling]) -> None:
            trials = (
                c for c in candidates if not self._short_of_memory(choices | {demand.name: c}, gpu_bytes)
            )
            choices[demand.name] = next(trials, choices[demand.name])

        for demand in sorted(demands, key=lambda d: -d.memory.weights) if self.spare_host else ():
            adopt(demand, [replace(choices[demand.name], offload=demand.offload_modes[0])])
        for demand in demands:  # tiling changes the pixels, so remove it first
            if demand.tiling is None:
                adopt(demand, [replace(choices[demand.name], tiled=False)])
        # Stages whose offload slows a request most come first.
        for stage in ("denoiser", "vae_decoder", "text_encoder"):
            for demand in (d for d in demands if d.stage == stage and choices[d.name].offload != "none"):
                modes = demand.offload_modes
                if (
                    len(modes) > 1
                    and stage != "denoiser"
                    and self._shares_gpu_with_offloaded_denoiser(demand, choices)
                ):
                    # Offload this stage, and use the memory to keep more of the denoiser's blocks on the
                    # GPU.
                    modes = modes[1:]
                adopt(demand, [replace(choices[demand.name], offload=mode) for mode in modes])
        return choices

    def _shares_gpu_with_offloaded_denoiser(
        self, demand: MemoryDemand, choices: Mapping[str, OffloadAndTiling]
    ) -> bool:
        neighbours = (other for gpu in self.gpus if demand in gpu for other in gpu)
        return any(o.stage == "denoiser" and choices[o.name].offload == "sequential" for o in neighbours)

    def _available_bytes(
        self, demand: MemoryDemand, choices: Mapping[str, OffloadAndTiling], gpu_bytes: int
    ) -> int:
        own = demand.idle(choices[demand.name].offload)
        return min(
            usable_bytes(gpu_bytes, len(gpu)) - sum(d.idle(choices[d.name].offload) for d in gpu) + own
            for gpu in self.gpus
            if demand in gpu
        )

    def _short_of_memory(
        self, choices: Mapping[str, OffloadAndTiling], gpu_bytes: int
    ) -> MemoryDemand | None:
        """The largest process whose peak does not fit, or None if all fit."""
        idle = {name: demand.idle(choices[name].offload) for name, demand in self.demands.items()}
        peak = {name: _peak(demand, choices) for name, demand in self.demands.items()}
        short = []
        for gpu in self.gpus:
            free = usable_bytes(gpu_bytes, len(gpu)) - sum(idle[demand.name] for demand in gpu)
            short += [demand for demand in gpu if peak[demand.name] - idle[demand.name] > free]
        return max(short, key=lambda demand: peak[demand.name], default=None)

    def _explain(self, demand: MemoryDemand, choices: Mapping[str, OffloadAndTiling], gpu_bytes: int) -> str:
        other_stages = {other.name for gpu in self.gpus if demand in gpu for other in gpu} - {demand.name}
        return (
            f"{demand.name} needs {_peak(demand, choices) / GIB:.1f} GiB with offload: "
            f"{choices[demand.name].offload}, but a GPU of {gpu_bytes / GIB:.1f} GiB has "
            f"{max(0, self._available_bytes(demand, choices, gpu_bytes)) / GIB:.1f} for it after the margin"
            + (f" and beside {', '.join(sorted(other_stages))}" if other_stages else "")
        )


def _peak(demand: MemoryDemand, choices: Mapping[str, OffloadAndTiling]) -> int:
    choice = choices[demand.name]
    return demand.memory.peak(demand.spec, choice.offload, tiled=choice.tiled)


def demand_of(name: str, stage: str, memory: StageMemory, spec: Spec, options: LoadOptions) -> MemoryDemand:
    compiled = stage == "denoiser" and (options.compile is True or options.cuda_graphs)
    return MemoryDemand(
        name, stage, memory, spec, "none" if compiled else options.offload, options.vae_tiling
    )


def auto_offload_to_none(options: LoadOptions) -> LoadOptions:
    """Turns `offload: auto` into "none", for a stage on the CPU or one whose memory is unknown."""
    return replace(options, offload="none") if options.offload == "auto" else options


def plan_single_gpu(family: Family, options: LoadOptions, gpu_bytes: int) -> dict[str, LoadOptions]:
    """Each stage's load options, for one model that has one GPU to itself."""
    spec = family.card.default_spec()
    memories = {stage: family.memory(stage, options) for stage in STAGES}
    demands = [demand_of(stage, stage, memory, spec, options) for stage, memory in memories.items() if memory]
    given = MemoryPlan([demands]).allowances(gpu_bytes)
    return {
        stage: given[stage].apply(options) if stage in given else auto_offload_to_none(options)
        for stage in STAGES
    }
