"""Chooses each stage's offload and tiling so that the stages which share a GPU fit on it.

Stages on one GPU take turns when their peaks do not add up (turns.py). So a GPU is large enough if each
stage's peak fits beside what the others hold while they wait.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from models.errors import SetupError
from models.loading.options import LoadOptions
from models.memory.stage import GIB, Budget, Fixed, StageMemory
from models.spec import Spec

if TYPE_CHECKING:
    from models.families.protocol import Family

STAGES = ("text_encoder", "denoiser", "vae_decoder")
FASTEST_FIRST = ("none", "model", "sequential")
# The margin for what the estimates cannot see. A share of the GPU goes to fragmentation, kernel workspaces
# and the estimates' error, and each process has a CUDA context.
MARGIN_SHARE, CONTEXT_BYTES = 0.08, int(0.6 * GIB)


class DoesNotFit(SetupError):
    """Memory is short, whatever `auto` chooses."""


@dataclass(frozen=True)
class Demand:
    """What one process asks of its GPU at the model's default request."""

    name: str  # the same for all replicas and ranks of a deployment
    stage: str
    memory: StageMemory
    spec: Spec
    offload: str = "auto"
    tiling: bool | None = None  # None lets the plan choose

    @property
    def forms(self) -> tuple[str, ...]:
        """The offload forms that it may have, the fastest first."""
        if self.offload != "auto":
            return (self.offload,)
        return FASTEST_FIRST[:2] if self.stage == "vae_decoder" else FASTEST_FIRST

    def idle(self, offload: str) -> int:
        """What it holds while another stage has the GPU. A denoiser may be between two steps."""
        state = self.memory.state(self.spec, 1, False) if self.memory.state else 0
        return state + (self.memory.weights if offload == "none" else 0)


def unsized(name: str, stage: str, spec: Spec) -> Demand:
    """For a process whose files do not tell its size. Its CUDA context counts all the same."""
    return Demand(f"{name} (size unknown)", stage, StageMemory((), Fixed(0)), spec, offload="none")


@dataclass(frozen=True)
class Choice:
    offload: str
    tiled: bool


@dataclass(frozen=True)
class Allowance:
    """What the plan gives one process."""

    choice: Choice
    budget: Budget
    idle: int
    alone: bool  # no other stage can be on its GPU

    def apply(self, options: LoadOptions) -> LoadOptions:
        offloaded = self.choice.offload != "none"
        return replace(
            options,
            offload=self.choice.offload,
            budget=self.budget,
            shares_gpu=options.shares_gpu or not self.alone,
            compile=False if offloaded else options.compile,  # offload swaps a graph's weights under it
        )


def usable_bytes(gpu_bytes: int, processes: int) -> int:
    """What live tensors may take of a GPU."""
    return int(gpu_bytes * (1 - MARGIN_SHARE)) - processes * CONTEXT_BYTES


@dataclass(frozen=True)
class MemoryPlan:
    """`gpus` lists the sets of processes that may come to share a GPU. A process may be in several."""

    gpus: Sequence[Sequence[Demand]] = ()
    spare_host: bool = False  # keep all the weights on the GPU that fit there, even at the price of tiles
    _chosen: dict[int, dict[str, Choice]] = field(default_factory=dict, init=False, compare=False)

    @property
    def demands(self) -> dict[str, Demand]:
        return {demand.name: demand for gpu in self.gpus for demand in gpu}

    def allowances(self, gpu_bytes: int) -> dict[str, Allowance]:
        """By name. Raises `DoesNotFit`."""
        choices = self._chosen[gpu_bytes] = self._chosen.get(gpu_bytes) or self._choose(gpu_bytes)
        return {
            name: Allowance(
                choices[name],
                Budget(self._room(demand, choices, gpu_bytes), demand.memory),
                demand.idle(choices[name].offload),
                all(len(gpu) == 1 for gpu in self.gpus if demand in gpu),
            )
            for name, demand in self.demands.items()
        }

    def for_extra_replica(self, name: str, gpu_bytes: int) -> Allowance:
        """For a replica that autoscaling adds beside the planned ones. It may land on any of their GPUs."""
        demand, planned = self.demands[name], self.allowances(gpu_bytes)
        rooms, slacks = [], []
        for gpu in self.gpus:
            others = [(planned[other.name], other.spec) for other in gpu]
            rooms.append(usable_bytes(gpu_bytes, len(gpu) + 1) - sum(given.idle for given, _ in others))
            busiest = max(g.budget.peak(spec, g.choice.offload, None) - g.idle for g, spec in others)
            slacks.append(rooms[-1] - busiest)
        budget = Budget(min(rooms), demand.memory)
        fitting = (
            form
            for form in demand.forms
            if budget.fits(demand.spec, form, demand.tiling)
            and (form != "none" or demand.idle(form) <= min(slacks))
        )
        form = next(fitting, demand.forms[-1])
        tiled = budget.tiles(demand.spec, form, demand.tiling)
        return Allowance(Choice(form, tiled), budget, demand.idle(form), alone=False)

    def _choose(self, gpu_bytes: int) -> dict[str, Choice]:
        """Starts from the leanest choices, and gives up one saving after another while all still fits."""
        demands = self.demands.values()
        choices = {d.name: Choice(d.forms[-1], d.memory.can_tile and d.tiling is not False) for d in demands}
        if short := self._short_of_memory(choices, gpu_bytes):
            raise DoesNotFit(self._explain(short, choices, gpu_bytes))

        def adopt(demand: Demand, candidates: Sequence[Choice]) -> None:
            trials = (
                c for c in candidates if not self._short_of_memory(choices | {demand.name: c}, gpu_bytes)
            )
            choices[demand.name] = next(trials, choices[demand.name])

        for demand in sorted(demands, key=lambda d: -d.memory.weights) if self.spare_host else ():
            adopt(demand, [replace(choices[demand.name], offload=demand.forms[0])])
        for demand in demands:  # tiles change the pixels, so they are the first to go
            if demand.tiling is None:
                adopt(demand, [replace(choices[demand.name], tiled=False)])
        for stage in ("denoiser", "vae_decoder", "text_encoder"):  # by what offload costs a request
            for demand in (d for d in demands if d.stage == stage and choices[d.name].offload != "none"):
                forms = demand.forms
                if len(forms) > 1 and stage != "denoiser" and self._beside_streaming(demand, choices):
                    forms = forms[1:]  # the room is better spent on the denoiser's resident blocks
                adopt(demand, [replace(choices[demand.name], offload=form) for form in forms])
        return choices

    def _beside_streaming(self, demand: Demand, choices: Mapping[str, Choice]) -> bool:
        neighbours = (other for gpu in self.gpus if demand in gpu for other in gpu)
        return any(o.stage == "denoiser" and choices[o.name].offload == "sequential" for o in neighbours)

    def _room(self, demand: Demand, choices: Mapping[str, Choice], gpu_bytes: int) -> int:
        own = demand.idle(choices[demand.name].offload)
        return min(
            usable_bytes(gpu_bytes, len(gpu)) - sum(d.idle(choices[d.name].offload) for d in gpu) + own
            for gpu in self.gpus
            if demand in gpu
        )

    def _short_of_memory(self, choices: Mapping[str, Choice], gpu_bytes: int) -> Demand | None:
        """The largest process whose peak does not fit."""
        idle = {name: demand.idle(choices[name].offload) for name, demand in self.demands.items()}
        peak = {name: _peak(demand, choices) for name, demand in self.demands.items()}
        short = []
        for gpu in self.gpus:
            free = usable_bytes(gpu_bytes, len(gpu)) - sum(idle[demand.name] for demand in gpu)
            short += [demand for demand in gpu if peak[demand.name] - idle[demand.name] > free]
        return max(short, key=lambda demand: peak[demand.name], default=None)

    def _explain(self, demand: Demand, choices: Mapping[str, Choice], gpu_bytes: int) -> str:
        mates = {other.name for gpu in self.gpus if demand in gpu for other in gpu} - {demand.name}
        return (
            f"{demand.name} needs {_peak(demand, choices) / GIB:.1f} GiB with offload: "
            f"{choices[demand.name].offload}, but a GPU of {gpu_bytes / GIB:.1f} GiB has "
            f"{max(0, self._room(demand, choices, gpu_bytes)) / GIB:.1f} for it after the margin"
            + (f" and beside {', '.join(sorted(mates))}" if mates else "")
        )


def _peak(demand: Demand, choices: Mapping[str, Choice]) -> int:
    choice = choices[demand.name]
    return demand.memory.peak(demand.spec, choice.offload, tiled=choice.tiled)


def demand_of(name: str, stage: str, memory: StageMemory, spec: Spec, options: LoadOptions) -> Demand:
    compiled = stage == "denoiser" and options.compile is True
    return Demand(name, stage, memory, spec, "none" if compiled else options.offload, options.vae_tiling)


def without_auto(options: LoadOptions) -> LoadOptions:
    """For a stage on the CPU, or one whose memory is unknown."""
    return replace(options, offload="none") if options.offload == "auto" else options


def fit_alone(family: Family, options: LoadOptions, gpu_bytes: int) -> dict[str, LoadOptions]:
    """The options of each stage, for one model that has one GPU to itself."""
    spec = Spec("", task=family.card.tasks[0], **family.card.defaults)
    memories = {stage: family.memory(stage, options) for stage in STAGES}
    demands = [demand_of(stage, stage, memory, spec, options) for stage, memory in memories.items() if memory]
    given = MemoryPlan([demands]).allowances(gpu_bytes)
    return {
        stage: given[stage].apply(options) if stage in given else without_auto(options) for stage in STAGES
    }
