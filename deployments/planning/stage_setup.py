"""What the builder tells each process of a stage: how to load, and how much memory it has."""

from dataclasses import dataclass, field

from models.memory.fit import Allowance, MemoryPlan, without_auto
from models.memory.stage import StageMemory
from models.options import LoadOptions


@dataclass(frozen=True)
class StageSetup:
    name: str  # of its deployment
    options: LoadOptions  # as configured, so `offload` may be "auto"
    memory: StageMemory | None = None
    plan: MemoryPlan = field(default_factory=MemoryPlan)
    gpu_bytes: int | None = None  # None if the GPUs are still to come; each process then measures its own
    # For each planned replica, how many GPUs further along its node it goes from the one that Ray gave it.
    gpu_offsets: tuple[int, ...] = (0,)
    may_use_cpu: bool = False  # if its GPU turns out to be unusable

    def allowance(self, gpu_bytes: int | None = None, *, extra: bool = False) -> Allowance | None:
        """None on the CPU, and where the GPU's size or the stage's is unknown."""
        gpu_bytes = self.gpu_bytes or gpu_bytes
        if not gpu_bytes or self.name not in self.plan.demands:
            return None
        if extra:
            return self.plan.for_extra_replica(self.name, gpu_bytes)
        return self.plan.allowances(gpu_bytes)[self.name]

    def load_options(self, gpu_bytes: int | None = None, *, extra: bool = False) -> LoadOptions:
        """With `auto` resolved. An `extra` replica is one beyond those planned for its node."""
        allowance = self.allowance(gpu_bytes, extra=extra)
        return allowance.apply(self.options) if allowance else without_auto(self.options)
