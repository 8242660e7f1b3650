"""Where weights live: on the GPU, or in host memory until they are needed."""

from functools import partial

import torch

from models.loading import Loader


class Residence:
    """`none`: always on the GPU. `model`: one module at a time, during a request. `sequential`: one layer."""

    def __init__(self, loader: Loader, mode: str) -> None:
        self._device, self._shared = loader.device, loader.options.shares_gpu
        self._resident: torch.nn.Module | None = None
        for module in loader.modules.values():
            if mode == "sequential":
                from diffusers.hooks import apply_group_offloading

                apply_group_offloading(module, self._device, offload_type="leaf_level")
            elif mode == "model":
                for entry in module.modules():  # a family may call a module's parts directly
                    entry.register_forward_pre_hook(partial(self._bring, module))
            else:
                module.to(self._device)

    def release(self) -> None:
        """The stages may share a GPU, so the memory goes back to the driver."""
        if self._resident is not None:
            self._resident.to("cpu")
        if self._resident is not None or self._shared:
            torch.cuda.empty_cache()
        self._resident = None

    def _bring(self, module: torch.nn.Module, *_: object) -> None:
        if self._resident is not module:
            if self._resident is not None:
                self.release()
            self._resident = module
            module.to(self._device)
