"""`shard_weights`: gathers each block's weights with FSDP2 while the block before it runs.

`fully_shard` is given a module of its own for each block, which holds the block's shards. So the model keeps
its classes and plain parameters, and quantised weights, LoRAs, compiled blocks and tensor parallelism need
not know of FSDP. Its own hooks would also miss the families that call a block's layers directly.

Every rank must gather the same blocks in the same order. So that order depends on nothing but the calls of
the current forward pass, and nothing stays gathered after it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from models.errors import SetupError
from models.loading.loader import Loader
from models.optimize.offload.blocks import spread
from models.optimize.offload.pinning import pin_in_place
from models.parallel.mesh import Axis
from models.parallel.weight_shards import WeightShard, block_name, shard_of, shardable_layers


class _Shards(torch.nn.Module):
    """FSDP refuses a `ParameterList`, which has no `forward`."""


class ShardedBlock:
    """With offload its shards are in host memory, and their GPU storage is empty unless it is `uploaded`."""

    def __init__(self, shards: Sequence[WeightShard], mesh: DeviceMesh, device: torch.device) -> None:
        self._shards, self.uploaded = shards, True
        parts = [part for shard in shards for part in shard.parts]
        self.size = sum(part.nbytes for part in parts)
        self._host = [] if parts[0].device == device else parts
        self._local = [torch.empty_like(part, device=device) for part in parts] if self._host else parts
        self._fsdp: Any = _Shards()
        for index, part in enumerate(parts):
            blank = torch.empty(len(part) * mesh.size(), dtype=part.dtype, device="meta")
            self._fsdp.register_parameter(str(index), torch.nn.Parameter(blank, requires_grad=False))
        fully_shard(self._fsdp, mesh=mesh)
        state = {str(i): DTensor.from_local(part, mesh, [Shard(0)]) for i, part in enumerate(self._local)}
        self._fsdp.load_state_dict(state, assign=True)
        self._pending: Any = None
        self.unload()

    def start_gather(self, stay_uploaded: bool) -> None:
        if self._pending is not None:
            return
        if not self.uploaded:
            for local, host in zip(self._local, self._host, strict=True):
                local.untyped_storage().resize_(host.nbytes)
                local.copy_(host, non_blocking=True)
            self.uploaded = True
        self._pending = self._fsdp.unshard(async_op=True)
        if not stay_uploaded:  # FSDP has copied the shards into its buffer
            self.unload()

    def finish_gather(self) -> None:
        self._pending.wait()
        self._pending = None
        gathered = self._fsdp.parameters()
        for shard in self._shards:
            shard.use([next(gathered) for _ in shard.parts])

    def free_gathered(self) -> None:
        if self._pending is not None:  # the other ranks have started it too, and FSDP cannot cancel one
            self.finish_gather()
        for shard in self._shards:
            shard.use_placeholder()
        self._fsdp.reshard()

    def unload(self) -> None:
        if self._host:
            self.uploaded = False
            for local in self._local:
                local.untyped_storage().resize_(0)


class ShardedModel:
    """The device holds the resident shards, and two whole blocks: the running one and the next."""

    def __init__(
        self, model: torch.nn.Module, axis: Axis, device: torch.device, uploads: torch.cuda.Stream | None
    ) -> None:
        """`uploads` is None unless the shards are offloaded."""
        assert axis.group is not None
        mesh = DeviceMesh.from_group(axis.group, device.type)
        shards: dict[str | None, list[WeightShard]] = {}
        for path, layer in model.named_modules():
            if shard := shard_of(layer):
                shards.setdefault(block_name(path), []).append(shard)
        if uploads:
            list(pin_in_place([shard.parts for own in shards.values() for shard in own]))
        self._stream = uploads
        blocks = {name: ShardedBlock(own, mesh, device) for name, own in shards.items()}
        self._blocks = list(blocks.values())
        self._next = dict(zip(self._blocks, self._blocks[1:], strict=False))
        self._running: ShardedBlock | None = None
        self._ahead: ShardedBlock | None = None
        self.resident = set(self._blocks)  # those whose shards stay on the GPU once they are uploaded
        self.bytes_uploaded = 0
        # Each goes before a family's own hooks, which may use the weights.
        for path, part in model.named_modules():
            if block := blocks.get(block_name(path)):
                part.register_forward_pre_hook(partial(self._require, block), prepend=True)
        model.register_forward_hook(self._after_forward)

    def keep_resident(self, room: int) -> int:
        """Under sequential offload, chooses the shards that stay on the GPU. Returns the room left."""
        self.resident = {self._blocks[i] for i in spread([block.size for block in self._blocks], room)}
        for block in self._blocks:
            if block not in self.resident:
                block.unload()
        return room - sum(block.size for block in self.resident)

    def unload(self) -> None:
        """Frees the GPU's copy of offloaded shards. One rank may do so alone."""
        for block in self._blocks:
            block.unload()

    def free_gathered(self) -> bool:
        """Returns whether a block was gathered. The model's own forward pass leaves none, unless it fails."""
        held = [block for block in (self._running, self._ahead) if block]
        self._running = self._ahead = None
        for block in held:
            block.free_gathered()
        return bool(held)

    def _after_forward(self, *_: object) -> None:
        self.free_gathered()

    def _require(self, block: ShardedBlock, *_: object) -> None:
        # Inside a compiled block, whose own hook has already run.
        if torch.compiler.is_compiling() or block is self._running:
            return
        if block is not self._ahead:
            self.free_gathered()
            self._start_gather(block)
        elif self._running:
            self._running.free_gathered()
        self._running, self._ahead = block, None
        block.finish_gather()
        if following := self._next.get(block):
            self._start_gather(following)

    def _start_gather(self, block: ShardedBlock) -> None:
        self.bytes_uploaded += 0 if block.uploaded else block.size
        with self._on_upload_stream():
            block.start_gather(stay_uploaded=block in self.resident)
        self._ahead = block

    @contextlib.contextmanager
    def _on_upload_stream(self) -> Iterator[None]:
        if self._stream:  # it reuses the buffer of the last all-gather, which the compute stream has read
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            yield


def shard_transformers(loader: Loader) -> dict[str, ShardedModel]:
    """Call it once the family has added its hooks, and before offload adds its own."""
    device, axis = loader.device, loader.mesh.shard
    # Uploads go on a stream of their own, so that they overlap with compute as the all-gathers do.
    stream = None if loader.options.offload == "none" else torch.cuda.Stream(device)
    sharded = {}
    for name, model in loader.modules.items():
        layers = shardable_layers(model) if name.startswith("transformer") else {}
        for layer in layers.values():
            if not shard_of(layer):  # a plug-in has loaded it whole
                WeightShard(layer, layer.weight, layer.weight.dtype, axis, loader.weights_device, device)
        if layers:
            sharded[name] = ShardedModel(model, axis, device, stream)
            if loader.options.offload == "sequential":
                sharded[name].keep_resident(0)  # until a budget says that there is room
    if not sharded:
        raise SetupError(
            f"shard_weights: {loader.checkpoint.source} has no transformer with repeated blocks; valid: false"
        )
    return sharded
