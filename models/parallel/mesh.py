"""The device mesh of one denoiser replica: the process groups of its `ParallelLayout`."""

import socket
from dataclasses import dataclass, replace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from models.parallel.layout import ParallelLayout

# Long, because a rank on a shared GPU may wait for its turn while the others are in a collective.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# The last ones exchange the most, and neighbouring ranks usually share a node.
DIMENSIONS = ("copy", "cfg", "ring", "sequence", "tensor")


@dataclass(frozen=True)
class Axis:
    """One dimension of the mesh: its size, this rank's index along it, and its process group."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None
    inner: "tuple[Axis, Axis] | None" = None  # `ring` and `ulysses`, if tokens are split over a ring

    @property
    def ring(self) -> "Axis":
        """Of the ranks that split tokens, those that pass keys and values round with this one."""
        return self.inner[0] if self.inner else Axis()

    @property
    def ulysses(self) -> "Axis":
        """Of the ranks that split tokens, those that divide the heads with this one. They are neighbours."""
        return self.inner[1] if self.inner else self


@dataclass(frozen=True)
class Mesh:
    """This rank's view of the device mesh. `Mesh()` is a single process, without torch.distributed."""

    cfg: Axis = Axis()
    sequence: Axis = Axis()  # all the ranks that split tokens: ring x Ulysses
    tensor: Axis = Axis()
    shard: Axis = Axis()  # the ranks that hold the shards of the same weights, under `shard_weights`
    device_mesh: DeviceMesh | None = None  # with `DIMENSIONS`, where "sequence" is Ulysses alone
    repeat: Axis = Axis()  # the ranks that compute the same, under `shard_weights: N`

    @property
    def shard_weights(self) -> bool:
        return self.shard.size > 1

    @property
    def layout(self) -> ParallelLayout:
        ulysses, ring = self.sequence.ulysses, self.sequence.ring
        degrees = self.cfg.size, ulysses.size, ring.size, self.tensor.size
        layout = ParallelLayout(*degrees, self.shard_weights, self.repeat.size)
        per_copy = self.shard.size * self.tensor.size % layout.ranks if self.shard_weights else 0
        return replace(layout, ranks_per_copy=per_copy)

    @property
    def size(self) -> int:
        return self.layout.ranks

    @property
    def axes(self) -> list[Axis]:
        """Those with several ranks. A broadcast along each in turn reaches the whole replica."""
        return [axis for axis in (self.cfg, self.sequence, self.tensor, self.repeat) if axis.size > 1]


def join(
    rank: int, layout: ParallelLayout, device: str, address: tuple[str, int], listener: socket.socket | None
) -> Mesh:
    """Starts torch.distributed with the other ranks at `address`, where rank 0 has opened `listener`.

    The store is given that socket, because by itself it would listen on every network interface.
    On GPUs, call `torch.cuda.set_device` first.
    """
    world = layout.ranks
    store = dist.TCPStore(
        *address,
        world,
        is_master=rank == 0,
        timeout=COLLECTIVE_TIMEOUT,
        master_listen_fd=listener.detach() if listener else None,
    )
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=COLLECTIVE_TIMEOUT)
    return build_mesh(layout, device)


def build_mesh(layout: ParallelLayout, device: str = "cpu") -> Mesh:
    """Creates the process groups, so every rank must call it.

    Spare ranks form further copies of the mesh. Any that are still left over get `Mesh()`.
    """
    copies = dist.get_world_size() // layout.ranks
    ranks = torch.arange(copies * layout.ranks, device="cpu")
    ranks = ranks.view(copies * layout.repeat, layout.cfg, layout.ring, layout.sequence, layout.tensor)
    mesh = DeviceMesh(device, ranks, mesh_dim_names=DIMENSIONS)
    token_group = _neighbours(ranks, layout.token_shards) if layout.ring > 1 and layout.sequence > 1 else None
    shard_group = _neighbours(ranks, layout.weight_shards) if layout.weight_shards > 1 else None
    if mesh.get_coordinate() is None:
        return Mesh()
    cfg, ring, ulysses, tensor = (_axis(mesh.get_group(name)) for name in DIMENSIONS[1:])
    sequence = ulysses
    if layout.ring > 1:
        sequence = replace(_axis(token_group) if token_group else ring, inner=(ring, ulysses))
    shard = _axis(shard_group) if shard_group else Axis()
    return Mesh(cfg, sequence, tensor, shard, mesh, shard if layout.repeat > 1 else Axis())


def _neighbours(ranks: torch.Tensor, size: int) -> dist.ProcessGroup | None:
    """This rank's group of `size` neighbours with the same tensor-parallel index. None for a spare rank."""
    group, _ = dist.new_subgroups_by_enumeration(ranks.movedim(-1, 0).reshape(-1, size).tolist())
    return group if isinstance(group, dist.ProcessGroup) else None


def _axis(group: dist.ProcessGroup) -> Axis:
    if group.size() == 1:
        return Axis()
    if dist.get_backend(group) == "nccl":  # its new groups get 10 minutes; other backends' get 30 already
        group.set_timeout(COLLECTIVE_TIMEOUT)
    return Axis(group.size(), group.rank(), group)
