"""The types of a memory estimate: a stage's weights and activations, and its budget on a GPU."""

from dataclasses import dataclass, replace
from typing import Protocol

from models.spec import Spec

GIB = 2**30


def without_inputs(spec: Spec) -> Spec:
    return replace(spec, task="t2v", conditions=())


@dataclass(frozen=True)
class BlockSize:
    """One repeated block's bytes, and the parts of them that several ranks can divide."""

    total: int
    matrices: int  # `shard_weights` divides these, and so does tensor parallelism
    unsplit: int = 0  # those of the matrices that tensor parallelism leaves whole
    experts: int = 0  # only tensor parallelism divides these further


@dataclass(frozen=True)
class ModuleSize:
    """One component's weights as they are loaded, in bytes."""

    name: str
    total: int
    in_blocks: int = 0  # the part in repeated blocks, which sequential offload streams to the GPU
    largest_block: int = 0
    # On the host, the weights stay memory-mapped from their files, so the kernel can page them out.
    mapped: bool = False
    copied: int = 0  # the part of a mapped module that is not, being one rank's share of larger tensors
    blocks: tuple[BlockSize, ...] = ()  # without them, no layout is taken to make the module smaller
    # Under `shard_weights`: what a forward pass gathers, and the room for the running block and the next.
    gathered: int = 0
    gather_buffers: int = 0

    @property
    def sequential_offload_bytes(self) -> int:
        """GPU memory under sequential offload: weights outside the blocks, the running block and the next."""
        return self.total - self.in_blocks + min(self.in_blocks, 2 * self.largest_block)


@dataclass(frozen=True)
class LoraMemory:
    """The LoRAs that are not merged, in bytes. All are in host memory; a request's are on the GPU too."""

    configured: tuple[tuple[str, int], ...] = ()  # by name
    folder: int = 0  # the bound on those from `lora_dir`
    second_stage: str | None = None  # the one that the family adds to a request for two stages

    @property
    def total(self) -> int:
        return self.folder + sum(size for _, size in self.configured)

    def for_request(self, spec: Spec) -> int:
        used = {*spec.lora, self.second_stage if spec.two_stage else None}
        return self.folder + sum(size for name, size in self.configured if name in used)


class Activations(Protocol):
    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        """Bytes of live tensors other than the weights, at the peak of a request."""


@dataclass(frozen=True)
class FixedActivations:
    """Activations that do not depend on the request."""

    bytes: int

    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        return self.bytes


@dataclass(frozen=True)
class StageMemory:
    """One process's weights and activations. It is pickled for other processes, so it must read no files."""

    modules: tuple[ModuleSize, ...]
    activations: Activations
    # The part of a denoiser's activations that stays between steps: latents, cached keys and values.
    state: Activations | None = None
    can_tile: bool = False
    loras: LoraMemory = LoraMemory()
    encoding: Activations | None = None  # a VAE's activations while it encodes a request's inputs

    @property
    def weights(self) -> int:
        return self.loras.total + sum(module.total for module in self.modules)

    def weights_on_device(self, offload: str) -> int:
        """The fewest bytes of weights on the device during a request. Offload loads one module at a time."""
        if offload == "none":
            return self.weights
        return max(
            (m.total if offload == "model" else m.sequential_offload_bytes for m in self.modules), default=0
        )

    def peak(self, spec: Spec, offload: str = "none", *, batch: int = 1, tiled: bool = False) -> int:
        loras = 0 if offload == "none" else self.loras.for_request(spec)  # `weights` has them all
        gathered = max((module.gather_buffers for module in self.modules), default=0)
        activations = self.activations(spec, batch, tiled and self.can_tile)
        return self.weights_on_device(offload) + gathered + loras + activations


@dataclass(frozen=True)
class Budget:
    """The GPU memory that a stage's tensors may use. The safety margin is already subtracted."""

    bytes: int
    memory: StageMemory

    def needs_tiling(self, spec: Spec, offload: str, batch: int = 1) -> bool:
        return self.memory.can_tile and self.memory.peak(spec, offload, batch=batch) > self.bytes

    def for_encoding(self, spec: Spec) -> "Budget | None":
        """The budget for encoding alone, where that is tiled or not whatever the decode is."""
        if self.memory.encoding is None or spec.task in ("t2v", "i2v"):
            return None
        return replace(self, memory=replace(self.memory, activations=self.memory.encoding))

    def spare_bytes(self, spec: Spec, batch: int = 1) -> int:
        """Under sequential offload, the bytes left for blocks that stay on the GPU for the whole request."""
        return max(0, self.bytes - self.memory.peak(spec, "sequential", batch=batch))

    def uses_tiling(self, spec: Spec, offload: str, tiling: bool | None, batch: int = 1) -> bool:
        """Whether the VAE will tile. `tiling` is the `vae_tiling` setting, with None for `auto`."""
        return self.needs_tiling(spec, offload, batch) if tiling is None else tiling

    def min_bytes(self, spec: Spec, offload: str, tiling: bool | None, batch: int = 1) -> int:
        """The least memory that the request can run in."""
        return self.memory.peak(
            spec, offload, batch=batch, tiled=self.uses_tiling(spec, offload, tiling, batch)
        )

    def fits(self, spec: Spec, offload: str, tiling: bool | None, batch: int = 1) -> bool:
        return self.min_bytes(spec, offload, tiling, batch) <= self.bytes

    def peak(self, spec: Spec, offload: str, tiling: bool | None, batch: int = 1) -> int:
        """What the request will use. Sequential offload fills spare memory with resident blocks."""
        least = self.min_bytes(spec, offload, tiling, batch)
        if encoding := self.for_encoding(spec):  # one of the two may run whole while the other is tiled
            encode = encoding.min_bytes(spec, offload, False if tiling is False else None)
            least = max(encode, self.min_bytes(without_inputs(spec), offload, tiling, batch))
        if offload != "sequential":
            return least
        return max(least, min(self.bytes, self.min_bytes(spec, "model", tiling, batch)))
