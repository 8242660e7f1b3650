"""The device mesh of one denoiser replica: cfg_parallel x sequence_parallel ranks."""

import socket
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

# Long, because a rank on a shared GPU may wait for its turn while the others are in a collective.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Axis:
    """One dimension of the mesh: its size, this rank's index along it, and its process group."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None


@dataclass(frozen=True)
class Mesh:
    """This rank's view of the device mesh. `Mesh()` is a single process, without torch.distributed."""

    cfg: Axis = Axis()
    sequence: Axis = Axis()

    @property
    def size(self) -> int:
        return self.cfg.size * self.sequence.size


def join(
    rank: int, cfg: int, sequence: int, device: str, address: tuple[str, int], listener: socket.socket | None
) -> Mesh:
    """Starts torch.distributed with the other ranks at `address`, where rank 0 has opened `listener`.

    The store is given that socket, because by itself it would listen on every network interface.
    On GPUs, call `torch.cuda.set_device` first.
    """
    world = cfg * sequence
    store = dist.TCPStore(
        *address,
        world,
        is_master=rank == 0,
        timeout=COLLECTIVE_TIMEOUT,
        master_listen_fd=listener.detach() if listener else None,
    )
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=COLLECTIVE_TIMEOUT)
    return build_mesh(cfg, sequence, device)


def build_mesh(cfg: int, sequence: int, device: str = "cpu") -> Mesh:
    """Creates the process groups, so every rank must call it. Spare ranks form further copies of the mesh.

    Sequence is the last dimension: its ranks exchange the most, and neighbours usually share a node.
    """
    shape = dist.get_world_size() // (cfg * sequence), cfg, sequence
    mesh = init_device_mesh(device, shape, mesh_dim_names=("copy", "cfg", "sequence"))
    return Mesh(cfg=_axis(mesh["cfg"]), sequence=_axis(mesh["sequence"]))


def _axis(dimension: DeviceMesh) -> Axis:
    if dimension.size() == 1:
        return Axis()
    group = dimension.get_group()
    if dist.get_backend(group) == "nccl":  # its new groups get 10 minutes; other backends' get 30 already
        group.set_timeout(COLLECTIVE_TIMEOUT)
    return Axis(dimension.size(), dimension.get_local_rank(), group)
