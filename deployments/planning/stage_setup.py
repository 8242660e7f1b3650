"""What the builder tells each process of a stage: how to load, and how much memory it has."""

from dataclasses import dataclass, field, replace

from models.loading.options import LoadOptions
from models.memory.plan import Allowance, MemoryPlan, auto_offload_to_none
from models.memory.stage import StageMemory


@dataclass(frozen=True)
class StageSetup:
    name: str  # of its deployment
    options: LoadOptions  # as configured, so `offload` may be "auto"
    memory: StageMemory | None = None
    plan: MemoryPlan = field(default_factory=MemoryPlan)
    gpu_bytes: int | None = None  # None with `wait_for_resources`; each process then measures its GPU
    # For each planned replica, how many GPUs further along its node it goes from the one that Ray gave it.
    gpu_offsets: tuple[int, ...] = (0,)
    may_use_cpu: bool = False  # if its GPU turns out to be unusable
    share: float = 0  # of a GPU, as we ask Ray for it
    # The offsets need a node with this many GPUs. On a smaller one nothing moves, and `packed_plan` holds.
    spread_over: int = 1
    packed_plan: MemoryPlan = field(default_factory=MemoryPlan)
    paused_bytes: int = 0  # host memory for a denoiser replica's paused runs; 0 if its family cannot pause

    def on_node_with(self, gpus: int) -> "StageSetup":
        """This setup, without its offsets if the node has too few GPUs for them."""
        if gpus >= self.spread_over:
            return self
        return replace(self, plan=self.packed_plan, gpu_offsets=(0,) * len(self.gpu_offsets), spread_over=1)

    def with_share(self, share: float) -> "StageSetup":
        """This setup, adjusted to the share that Ray gave. A `ray_actor_options` block can change it."""
        if not share:
            return replace(self, options=replace(self.options, device="cpu"), plan=MemoryPlan())
        if abs(share - self.share) < 1e-4:
            return self
        return replace(self, gpu_offsets=(0,) * len(self.gpu_offsets))

    def allowance(self, gpu_bytes: int | None = None, *, extra: bool = False) -> Allowance | None:
        """The stage's memory budget and offload. None on the CPU, or if a size is unknown."""
        gpu_bytes = self.gpu_bytes or gpu_bytes
        if not gpu_bytes or self.name not in self.plan.demands:
            return None
        if extra:
            return self.plan.for_extra_replica(self.name, gpu_bytes)
        return self.plan.allowances(gpu_bytes)[self.name]

    def load_options(self, gpu_bytes: int | None = None, *, extra: bool = False) -> LoadOptions:
        """The options with `auto` resolved. An `extra` replica is one beyond those planned for its node."""
        allowance = self.allowance(gpu_bytes, extra=extra)
        return allowance.apply(self.options) if allowance else auto_offload_to_none(self.options)
