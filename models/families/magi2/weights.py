"""Loads MAGI-2's weights into modules built on the meta device. Every name and shape must match."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors import safe_open

from models.errors import SetupError
from models.families.magi2.arch import TransformerConfig
from models.families.magi2.config import SHARD_INDEX, list_some, require, shard_names
from models.families.magi2.tensor_plan import tensor_plan
from models.families.magi2.transformer import Magi2Transformer
from models.loading.checkpoint import Checkpoint
from models.loading.digest import combined, tensor_digest
from models.loading.loader import Loader
from models.out_of_memory import is_out_of_memory
from models.parallel.tensor import apply_tensor_plan
from models.parallel.weight_shards import WeightShard, shardable_layers
from models.tensors import Tensors

LOADING_THREADS = 8


def load_transformer(loader: Loader, arch: TransformerConfig) -> Magi2Transformer:
    """Reads several shards at a time, directly to the target device, and only this rank's experts.

    A tensor that stays on the host in its stored dtype remains memory-mapped, and is never copied.
    """
    checkpoint, device = loader.checkpoint, loader.weights_device
    with torch.device("meta"):
        model = Magi2Transformer(arch, loader.mesh.sequence, loader.dtype, loader.options.attention)
    wanted, shards = model.state_dict(), shard_names(checkpoint)
    check_names(f"{SHARD_INDEX} in {checkpoint.source}", wanted, shards)
    shares = apply_tensor_plan(model, tensor_plan(arch), loader.mesh.tensor)  # `wanted` stays whole
    own = slice(model.own_moe_heads.start * arch.experts, model.own_moe_heads.stop * arch.experts)
    dense = shardable_layers(model) if loader.mesh.shard_weights else {}
    digests: dict[str, str] = {}  # of whole tensors as stored, so that every rank and layout has the same

    def read(shard: str) -> Tensors:
        names, where = [name for name in shards if shards[name] == shard], f"{shard} in {checkpoint.source}"
        state = {}
        with _reading(where), safe_open(require(checkpoint, shard), "pt") as file:
            check_names(where, names, set(names) & set(file.keys()))
            for name in names:
                stored, like, sharded = file.get_slice(name), wanted[name], ".moe_mlp." in name
                rows = arch.moe_heads * arch.experts if sharded else len(like)
                _check_shape(where, name, stored.get_shape(), [rows, *like.shape[1:]])
                digests[name] = tensor_digest(stored[:])
                values = stored[:][own] if sharded else stored[:]
                values = shares[name].take(values) if name in shares else values
                if layer := dense.get(name):
                    WeightShard(layer, values, like.dtype, loader.mesh.shard, device, loader.device)
                state[name] = layer.weight if layer else values.to(device, like.dtype)
        return state

    with ThreadPoolExecutor(LOADING_THREADS) as threads:
        states = list(threads.map(read, sorted(set(shards.values()))))
    model.load_state_dict({name: tensor for state in states for name, tensor in state.items()}, assign=True)
    loader.digests["transformer"] = combined(digests)
    return model


def read_pickle(checkpoint: Checkpoint, name: str) -> dict:
    """Loads with `weights_only`, so a pickle that would run code is refused."""
    path = require(checkpoint, name)
    with _reading(f"{name} in {checkpoint.source}"):
        return dict(torch.load(path, map_location="cpu", weights_only=True))


def read_prefixed(checkpoint: Checkpoint, name: str, prefix: str) -> Tensors:
    """Reads the tensors whose names start with `prefix` from a safetensors file, and strips the prefix."""
    with _reading(f"{name} in {checkpoint.source}"), safe_open(require(checkpoint, name), "pt") as file:
        keys = file.keys()
        return {key.removeprefix(prefix): file.get_tensor(key) for key in keys if key.startswith(prefix)}


def assign_weights(
    module: torch.nn.Module, state: Mapping[str, torch.Tensor], where: str, dtype: torch.dtype
) -> None:
    wanted = module.state_dict()
    check_names(where, wanted, state)
    for name, like in wanted.items():
        _check_shape(where, name, list(state[name].shape), list(like.shape))
    module.load_state_dict({name: tensor.to(dtype) for name, tensor in state.items()}, assign=True)


def check_names(where: str, wanted: Collection[str], found: Collection[str]) -> None:
    missing, extra = sorted(set(wanted) - set(found)), sorted(set(found) - set(wanted))
    faults = [f"lacks the tensors {list_some(missing)}"] if missing else []
    faults += [f"has the unexpected tensors {list_some(extra)}"] if extra else []
    if faults:
        raise SetupError(f"{where} {' and '.join(faults)}")


def _check_shape(where: str, name: str, found: list[int], wanted: list[int]) -> None:
    if found != wanted:
        raise SetupError(f"{name} of {where} has the shape {found}, but the configuration needs {wanted}")


@contextlib.contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # each file format raises its own classes
        if is_out_of_memory(error):
            raise SetupError(
                f"ran out of memory at {where}; raise sequence_parallel or set offload: sequential"
            ) from None
        raise SetupError(f"cannot read {where} as plain tensors: {str(error)[:600]}") from error
