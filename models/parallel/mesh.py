"""The ranks of one denoiser replica: a grid of CFG-parallel rows and sequence-parallel columns."""

import socket
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

# Long, because a rank on a shared GPU may wait for its turn while the others are in a collective.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Axis:
    """This rank's place along one kind of parallelism."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None


@dataclass(frozen=True)
class Mesh:
    cfg: Axis = Axis()
    sequence: Axis = Axis()

    @property
    def size(self) -> int:
        return self.cfg.size * self.sequence.size


def join(
    rank: int, cfg: int, sequence: int, device: str, address: tuple[str, int], listener: socket.socket | None
) -> Mesh:
    """Meet the other ranks at `address`, where rank 0 has opened `listener`.

    Given its own socket, the store does not bind every interface. Neighbouring ranks form a sequence
    group, because those exchange the most.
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
    return build_mesh(cfg, sequence)


def build_mesh(cfg: int, sequence: int) -> Mesh:
    """Lay the joined ranks out. All of them must call this together."""
    grid = torch.arange(dist.get_world_size()).view(-1, cfg, sequence)
    return Mesh(cfg=_axis(grid.transpose(1, 2).flatten(0, 1)), sequence=_axis(grid.flatten(0, 1)))


def _axis(groups: torch.Tensor) -> Axis:
    if groups.shape[1] == 1:
        return Axis()
    group, _ = dist.new_subgroups_by_enumeration(groups.tolist(), timeout=COLLECTIVE_TIMEOUT)
    assert isinstance(group, dist.ProcessGroup)
    return Axis(groups.shape[1], dist.get_rank(group), group)
