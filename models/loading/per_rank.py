"""Fills a transformer with one rank's share of its weights, for `tensor_parallel` and `shard_weights`.

It goes a layer at a time, so a rank never holds more than its share and one whole layer. The files are
memory-mapped, and of a weight that is neither merged with a LoRA nor quantised only the share is read.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from models import private_api
from models.errors import SetupError
from models.loading.digest import combined, tensor_digest
from models.optimize.lora.merging import patched_copy
from models.optimize.lora.targets import Target
from models.optimize.packed import PackedWeight
from models.optimize.quant import quantise_layer
from models.parallel.tensor import shares_in
from models.parallel.weight_shards import WeightShard, shardable_layers

if TYPE_CHECKING:
    from models.loading.loader import Loader

Readers = Mapping[str, Callable[[], torch.Tensor]]  # by state dict key: the whole tensor, in any float dtype


def fill_per_rank(
    loader: Loader, component: str, model: torch.nn.Module, readers: Readers, digest_quantised: bool
) -> str:
    """Fills `model`, whose parameters are on the meta device and have their final dtypes and shapes.

    Returns the digest that one rank alone would compute, so that a saved run resumes under any layout. That
    rank sees the weights already quantised if `digest_quantised`.
    """
    shares = shares_in(model)
    patches = loader.merger.patches_for(component, model)
    unstored = {target: torch.zeros(target.shape) for target in patches if target.tensor is None}
    for target, zeros in unstored.items():  # a LoRA may add a bias to a layer that has none
        blank = torch.empty_like(zeros, dtype=target.layer.weight.dtype, device="meta")
        setattr(target.layer, target.parameter, torch.nn.Parameter(blank, requires_grad=False))
    sharded = shardable_layers(model) if loader.mesh.shard_weights else {}
    digests: dict[str, str] = {}
    filled: dict[int, tuple[str, torch.Tensor]] = {}  # by the blank's id, so that tied weights stay tied
    blanks = model.state_dict(keep_vars=True)

    def read(key: str, target: Target, dtype: torch.dtype) -> torch.Tensor:
        tensor = unstored[target] if target in unstored else readers[key]()
        if isinstance(tensor, PackedWeight) and key in shares:
            raise SetupError(
                f"tensor_parallel cannot split a {component} whose file is quantised; "
                "use an unquantised file, and set quant"
            )
        if target not in unstored:
            digests[key] = tensor_digest(tensor, dtype)
        tensor = shares[key].take(tensor) if key in shares else tensor
        return (
            patched_copy(tensor.to(dtype), patches.pop(target), loader.device)
            if target in patches
            else tensor
        )

    for key, blank in blanks.items():
        path, _, name = key.rpartition(".")
        layer: Any = model.get_submodule(path)
        put = partial(private_api.replace_tensor, layer, name)
        if id(blank) in filled:
            first, tensor = filled[id(blank)]
            digests[key] = digests[first]
            put(tensor)
            continue
        tensor = read(key, Target(layer, name), blank.dtype)
        if name == "weight" and (quantised := quantise_layer(loader, path, layer, tensor)) is not None:
            tensor = quantised
            if digest_quantised and not shares:  # shares are quantised apart, so each rank's would differ
                digests[key] = tensor_digest(tensor)
        if key in sharded:
            WeightShard(layer, tensor, blank.dtype, loader.mesh.shard, loader.weights_device, loader.device)
            continue
        # A copy, because a mapped tensor would keep all the pages of its file that were read.
        tensor = tensor.to(loader.weights_device, blank.dtype, copy=type(tensor) is torch.Tensor)
        if isinstance(blank, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        filled[id(blank)] = key, tensor
        put(tensor)
    return combined(digests)
