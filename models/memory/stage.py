"""The memory that one process of a stage needs: its weights, and the activations of a request."""

from dataclasses import dataclass
from typing import Protocol

from models.spec import Spec

GIB = 2**30


@dataclass(frozen=True)
class ModuleSize:
    """One component's weights as they are loaded, in bytes."""

    name: str
    total: int
    in_blocks: int = 0  # the part in repeated blocks, which sequential offload streams to the GPU
    largest_block: int = 0
    mapped: bool = False  # in host memory they stay mapped from their files, so they can be paged out

    @property
    def streaming(self) -> int:
        """On the GPU under sequential offload: all that is not in a block, the running block and the next."""
        return self.total - self.in_blocks + min(self.in_blocks, 2 * self.largest_block)


class Activations(Protocol):
    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        """Bytes of live tensors besides the weights, at the worst moment of a request."""


@dataclass(frozen=True)
class Fixed:
    """Activations that do not depend on the request."""

    bytes: int

    def __call__(self, spec: Spec, batch: int, tiled: bool) -> int:
        return self.bytes


@dataclass(frozen=True)
class StageMemory:
    """It is pickled and sent to other processes, and reads no file once it is made."""

    modules: tuple[ModuleSize, ...]
    activations: Activations
    # The part of a denoiser's activations that lasts from one step to the next: latents, cached keys.
    state: Activations | None = None
    can_tile: bool = False

    @property
    def weights(self) -> int:
        return sum(module.total for module in self.modules)

    def weights_at_work(self, offload: str) -> int:
        """The least that is on the device during a request. Offload holds one module at a time."""
        if offload == "none":
            return self.weights
        return max((m.total if offload == "model" else m.streaming for m in self.modules), default=0)

    def peak(self, spec: Spec, offload: str = "none", *, batch: int = 1, tiled: bool = False) -> int:
        return self.weights_at_work(offload) + self.activations(spec, batch, tiled and self.can_tile)


@dataclass(frozen=True)
class Budget:
    """What a stage's live tensors may take of its device. The margin has been taken off already."""

    bytes: int
    memory: StageMemory

    def needs_tiles(self, spec: Spec, offload: str, batch: int = 1) -> bool:
        return self.memory.can_tile and self.memory.peak(spec, offload, batch=batch) > self.bytes

    def spare(self, spec: Spec, batch: int = 1) -> int:
        """Under sequential offload, the room for blocks that stay on the GPU throughout the request."""
        return max(0, self.bytes - self.memory.peak(spec, "sequential", batch=batch))

    def tiles(self, spec: Spec, offload: str, tiling: bool | None, batch: int = 1) -> bool:
        """`tiling` is the setting `vae_tiling`, with None for `auto`."""
        return self.needs_tiles(spec, offload, batch) if tiling is None else tiling

    def least(self, spec: Spec, offload: str, tiling: bool | None, batch: int = 1) -> int:
        """What the request cannot do without."""
        return self.memory.peak(spec, offload, batch=batch, tiled=self.tiles(spec, offload, tiling, batch))

    def fits(self, spec: Spec, offload: str, tiling: bool | None, batch: int = 1) -> bool:
        return self.least(spec, offload, tiling, batch) <= self.bytes

    def peak(self, spec: Spec, offload: str, tiling: bool | None, batch: int = 1) -> int:
        """What the request will take. Sequential offload fills the spare room with resident blocks."""
        least = self.least(spec, offload, tiling, batch)
        if offload != "sequential":
            return least
        return max(least, min(self.bytes, self.least(spec, "model", tiling, batch)))
