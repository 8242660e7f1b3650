"""`shard_weights`: which weights are sharded, and the shard of one that a rank keeps.

Only the matrices in a transformer's blocks are. The rest is a few percent of a model, and stays whole so
that families and LoRAs can read it at any time.
"""

from collections.abc import Sequence
from typing import Any

import torch

from models import private_api
from models.optimize.quant import assembler, inner_tensors
from models.parallel.mesh import Axis

# A shard has a multiple of this many values, so that it is aligned whatever its dtype.
ALIGNMENT = 16
_NEVER_SHARDED = (torch.nn.Embedding, torch.nn.LayerNorm)


class WeightShard:
    """One rank's part of a layer's `weight`. A quantised weight has a part of its data and of its scales.

    Between uses the layer holds a placeholder with the weight's shape, dtype and device, and one value: NaN.
    So code that reads the weight while it is not gathered fails the request instead of spoiling it.
    """

    def __init__(
        self,
        layer: torch.nn.Module,
        whole: Any,
        dtype: torch.dtype,
        axis: Axis,
        home: torch.device,
        device: torch.device,
    ) -> None:
        """Reads only its own part of a memory-mapped `whole`, and keeps it on `home`."""
        self._layer, self._assemble = layer, assembler(whole)
        typed = [(tensor, tensor.dtype) for tensor in inner_tensors(whole)] or [(whole, dtype)]
        self.parts = [_own_part(tensor, kind, axis, home) for tensor, kind in typed]
        self._blanks = [_blank(tensor.shape, kind, device) for tensor, kind in typed]
        self._placeholder = self._parameter(self._blanks)
        self.use_placeholder()
        vars(layer)["weight_shard"] = self

    def use(self, gathered: Sequence[torch.Tensor]) -> None:
        """`gathered` has, for each of `parts`, the bytes of all ranks' parts in order."""
        tensors = [
            flat.view(like.dtype)[: like.numel()].view(like.shape)
            for flat, like in zip(gathered, self._blanks, strict=True)
        ]
        private_api.replace_tensor(self._layer, "weight", self._parameter(tensors))

    def use_placeholder(self) -> None:
        private_api.replace_tensor(self._layer, "weight", self._placeholder)

    def _parameter(self, tensors: Sequence[torch.Tensor]) -> torch.nn.Parameter:
        return torch.nn.Parameter(self._assemble(tensors), requires_grad=False)


def shard_of(layer: torch.nn.Module) -> WeightShard | None:
    return vars(layer).get("weight_shard")


def shardable_layers(model: torch.nn.Module) -> dict[str, Any]:
    """The layers whose `weight` is to be sharded, by that weight's key. `model` may be on the meta device.

    models/memory/loaded_sizes.py must agree.
    """
    places: dict[int, list[str]] = {}
    for key, weight in model.named_parameters(remove_duplicate=False):
        places.setdefault(id(weight), []).append(key)
    layers = {}
    for key, *tied in places.values():
        path, _, name = key.rpartition(".")
        layer: Any = model.get_submodule(path)
        if tied or name != "weight" or layer.weight.ndim < 2 or isinstance(layer, _NEVER_SHARDED):
            continue
        # A request's LoRA reads the weights of other convolutions outside their block.
        plain = getattr(layer, "groups", 1) == 1 and getattr(layer, "padding_mode", "zeros") == "zeros"
        if plain and block_name(path):
            layers[key] = layer
    return layers


def block_name(path: str) -> str | None:
    """A submodule's path up to its first number, such as `blocks.3`; None if it is in no block."""
    parts = path.split(".")
    return next((".".join(parts[: i + 1]) for i, part in enumerate(parts) if part.isdigit()), None)


def _own_part(whole: torch.Tensor, dtype: torch.dtype, axis: Axis, device: torch.device) -> torch.Tensor:
    """A range of the flattened tensor, so any number of ranks divides it. The last ranges are padded."""
    length = -(-whole.numel() // (axis.size * ALIGNMENT)) * ALIGNMENT
    own = whole.detach().reshape(-1)[axis.rank * length : (axis.rank + 1) * length]
    part = torch.empty(length, dtype=dtype, device=device)
    part[: len(own)].copy_(own)
    # As one dtype that every backend can gather. FSDP does no arithmetic on a forward pass.
    return part.view(torch.float32)


def _blank(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    value = torch.tensor(torch.nan if dtype.is_floating_point else 0).to(dtype)
    return value.to(device).expand(shape)
