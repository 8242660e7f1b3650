"""Offload: weights live in host memory, and are copied to the GPU when they are needed and never back.

diffusers' group offloading is not used, because it keeps no blocks resident, does not prefetch from one
forward pass into the next, and pins tensor by tensor, which can nearly double the host memory.
"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch

from models.loading.loader import Loader
from models.optimize.offload.blocks import OffloadedModule
from models.optimize.offload.pinning import pin
from models.optimize.offload.transfer import Uploader
from models.optimize.offload.weights import WeightGroup
from models.spec import Spec

if TYPE_CHECKING:
    from models.parallel.fsdp import ShardedModel


class Offloader:
    """Places a stage's modules as `options.offload` says.

    - `none`: all are on the device.
    - `model`: the module that is running is on the GPU.
    - `sequential`: its blocks are copied in one by one as they run. Those that fit the budget stay resident.

    A `sharded` module uploads this rank's shards itself, and is told here which of them may stay.
    """

    def __init__(self, loader: Loader, sharded: Mapping[str, "ShardedModel"] | None = None) -> None:
        self._sharded: dict[OffloadedModule, ShardedModel] = {}
        self._options = options = loader.options
        self._on_gpu = loader.device.type == "cuda"
        self._modules: list[OffloadedModule] = []
        self._active: OffloadedModule | None = None
        self._uploader: Uploader | None = None
        if options.offload == "none":
            for module in loader.modules.values():
                module.to(loader.device)
            return
        self._uploader = Uploader(loader.device)
        for name, module in loader.modules.items():
            offloaded = OffloadedModule(module, self._uploader, streamed=options.offload == "sequential")
            pin(offloaded.weights, enabled=name not in loader.mapped)
            self._add_hooks(module, offloaded)
            self._modules.append(offloaded)
            if sharded and name in sharded:
                self._sharded[offloaded] = sharded[name]

    @property
    def bytes_moved(self) -> int:
        """The bytes of weights copied to the GPU since loading."""
        shards = sum(model.bytes_uploaded for model in self._sharded.values())
        return shards + (self._uploader.bytes_moved if self._uploader else 0)

    @property
    def resident_blocks(self) -> int:
        """How many blocks of the module that ran last stay on the GPU."""
        return len(self._sharded.get(self._active, self._active).resident) if self._active else 0

    def begin_request(self, spec: Spec, batch: int) -> None:
        """Chooses the blocks that stay on the GPU, and frees those that this request has no room for."""
        budget = self._options.budget
        if budget and self._options.offload == "sequential":
            spare = budget.spare_bytes(spec, batch)
            for module in self._modules:
                sharded = self._sharded.get(module)
                module.keep_resident(sharded.keep_resident(spare) if sharded else spare)

    def end_request(self) -> None:
        """Keeps weights on the GPU for the next request only if the plan gives this stage a GPU to itself."""
        options = self._options
        if options.shares_gpu or (self._modules and options.budget is None):
            self.release()
        elif self._active:  # leave no copy in flight, in case the engine is deleted next
            self._active.finish_prefetch()

    def release(self) -> None:
        """Frees the offloaded weights, which return when next used, and gives cached memory to the driver."""
        self._switch_to(None)
        if self._on_gpu:
            torch.cuda.empty_cache()

    def _add_hooks(self, module: torch.nn.Module, offloaded: OffloadedModule) -> None:
        # Every submodule has a hook, because families call parts directly, and some blocks are only lists.
        # It goes first, because a family's own hooks may use the weights.
        for part, block in offloaded.block_of.items():
            part.register_forward_pre_hook(partial(self._before_forward, offloaded, block), prepend=True)
        # The generic family pauses inside a hook on the module, and `release` may be called meanwhile.
        module.register_forward_pre_hook(partial(self._before_forward, offloaded, None))

    def _before_forward(self, module: OffloadedModule, block: WeightGroup | None, *_: object) -> None:
        if torch.compiler.is_compiling():  # inside a compiled block, whose own hook has already run
            return
        if module is not self._active:
            self._switch_to(module)
        module.require(block)

    def _switch_to(self, module: OffloadedModule | None) -> None:
        if self._active:
            self._active.unload()
            if sharded := self._sharded.get(self._active):
                sharded.unload()
        self._active = module
