"""Points a module's parameters and buffers at their host copies or at copies on the GPU."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch

from models import private_api
from models.optimize.offload.transfer import Uploader
from models.optimize.quant import assembler, inner_tensors
from models.parallel.weight_shards import shard_of


class Weight:
    """One parameter or buffer. `host` is its host copy: one tensor, or a quantised one's data and scales."""

    def __init__(self, tensor: Any) -> None:
        self.places: list[tuple[torch.nn.Module, str]] = []  # more than one if it is tied
        self._is_parameter = isinstance(tensor, torch.nn.Parameter)
        # Like Module.to, keep a plain parameter's identity, since other code may hold a reference to it.
        self._kept = tensor if type(tensor) is torch.nn.Parameter and not tensor.is_meta else None
        self._assemble = assembler(tensor)
        self.host: list[torch.Tensor] = inner_tensors(tensor) or [tensor.detach()]

    @classmethod
    def all_in(cls, module: torch.nn.Module) -> list["Weight"]:
        weights: dict[int, Weight] = {}
        for part in module.modules():
            own = {"recurse": False, "remove_duplicate": False}
            for name, tensor in (*part.named_parameters("", **own), *part.named_buffers("", **own)):
                if name == "weight" and shard_of(part):  # it comes and goes with its block's all-gather
                    continue
                if id(tensor) not in weights:
                    weights[id(tensor)] = cls(tensor)
                weights[id(tensor)].places.append((part, name))
        return list(weights.values())

    def point_at(self, tensors: Sequence[torch.Tensor]) -> None:
        """Makes the module use `tensors`, which are either `host` or copies of it on the GPU."""
        value = self._assemble(tensors)
        if self._kept is not None:
            self._kept.data = value
            return
        if self._is_parameter:
            value = torch.nn.Parameter(value, requires_grad=False)
        for part, name in self.places:
            private_api.replace_tensor(part, name, value)


class WeightGroup:
    """Weights that come to the GPU, and leave it, together."""

    def __init__(self, weights: Sequence[Weight], uploader: Uploader) -> None:
        self.size = sum(tensor.nbytes for weight in weights for tensor in weight.host)
        self.ready = False  # whether the module has them on the GPU
        self._weights, self._uploader = weights, uploader
        self._pending: tuple[list[torch.Tensor], Future[torch.cuda.Event]] | None = None

    def prefetch(self) -> None:
        if not self.ready and self._pending is None:
            self._pending = self._uploader.start([t for weight in self._weights for t in weight.host])

    def require(self) -> None:
        if self.ready:
            return
        self.prefetch()
        copies = iter(self._await_copies())
        for weight in self._weights:
            weight.point_at([next(copies) for _ in weight.host])
        self.ready = True

    def finish_prefetch(self) -> None:
        if self._pending:
            self.require()

    def unload(self) -> None:
        if self._pending:
            self._await_copies()  # or the allocator could hand out memory that a copy is still writing
        if self.ready:
            self.ready = False
            for weight in self._weights:
                weight.point_at(weight.host)

    def _await_copies(self) -> list[torch.Tensor]:
        assert self._pending is not None
        (copies, issued), self._pending = self._pending, None
        self._uploader.wait_for(issued)
        return copies
