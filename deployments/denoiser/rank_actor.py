"""A rank as a Ray actor, which joins the others in a torch.distributed process group."""

import asyncio
import os
import socket
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import ray

from deployments.denoiser.rank import Rank
from deployments.planning.stage_setup import StageSetup
from deployments.runtime.ray_worker import RayWorker
from models.families.protocol import Family
from models.loading.options import LoadOptions
from models.out_of_memory import use_expandable_segments
from models.parallel.layout import ParallelLayout

if TYPE_CHECKING:
    from models.parallel.mesh import Mesh


@dataclass(frozen=True)
class RankLocation:
    node: str
    gpu: str | None
    pid: int


@dataclass(frozen=True)
class RankConfig:
    """What a rank needs in order to join its process group."""

    rank: int
    layout: ParallelLayout
    rendezvous: tuple[str, int] | None  # rank 0's host and port; None for a group of one
    gpus_on_node: list[str]  # the GPUs of all the group's ranks on this node


@ray.remote
class RankActor(Rank):
    """An async actor, so that it answers heartbeats in the middle of a step."""

    def __init__(self) -> None:
        Rank.__init__(self, RayWorker())
        self._listener: socket.socket | None = None
        gpu = next((str(gpu) for gpu in ray.get_gpu_ids()), None)
        self._location = RankLocation(ray.get_runtime_context().get_node_id(), gpu, os.getpid())

    async def location(self) -> RankLocation:
        return self._location

    async def wait_forever(self) -> None:
        """Never returns. Ray fails the call when this process dies, so its caller learns of that at once."""
        await asyncio.Event().wait()

    async def open_rendezvous(self) -> tuple[str, int]:
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        return host, self._listener.getsockname()[1]

    async def load(self, family: Family, setup: StageSetup, config: RankConfig) -> None:
        join_mesh = partial(_join_mesh, config, self._location.gpu, self._listener)
        await self.load_engine(family, setup, config.rank, join_mesh)


def _join_mesh(
    config: RankConfig, gpu: str | None, listener: socket.socket | None, options: LoadOptions
) -> "Mesh | None":
    if options.device == "cuda":
        # Ray shows a rank only its own GPU, but NCCL must see its peers' too. Set this before CUDA starts.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(config.gpus_on_node)
        use_expandable_segments()
    import torch

    from models.parallel.mesh import join

    if options.device == "cuda" and torch.cuda.is_available():
        torch.cuda.set_device(config.gpus_on_node.index(str(gpu)))
    if not config.rendezvous:
        return None
    return join(config.rank, config.layout, options.device, config.rendezvous, listener)
