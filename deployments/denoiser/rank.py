"""One rank of a denoiser replica."""

import asyncio
import contextlib
import os
import socket
from dataclasses import dataclass

import ray

from deployments.planning.stage_setup import StageSetup
from deployments.runtime.stage_process import StageProcess
from deployments.runtime.worker import Worker, loading
from models.families.protocol import Family
from models.spec import Spec
from models.wire import Denoised, EncodedPictures, EncodedText, Latents, Step


@dataclass(frozen=True)
class RankLocation:
    node: str
    gpu: str | None
    pid: int


@dataclass(frozen=True)
class RankConfig:
    """A rank's place in its group."""

    rank: int
    cfg: int
    sequence: int
    meeting: tuple[str, int] | None  # None for a group of one
    gpus_on_node: list[str]


@ray.remote
class Rank:
    """Async, so that it answers `site` in the middle of a step."""

    def __init__(self) -> None:
        self._worker = Worker()
        self._listener: socket.socket | None = None
        gpu = next((str(gpu) for gpu in ray.get_gpu_ids()), None)
        self._site = RankLocation(ray.get_runtime_context().get_node_id(), gpu, os.getpid())

    async def site(self) -> RankLocation:
        return self._site

    async def live(self) -> None:
        """Never returns, so its caller hears of this process's death at once."""
        await asyncio.Event().wait()

    async def listen(self) -> tuple[str, int]:
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        return host, self._listener.getsockname()[1]

    async def load(self, family: Family, setup: StageSetup, seat: RankConfig) -> None:
        self._process = StageProcess(setup, is_rank=True)
        with loading():
            await self._worker.run(self._load, family, seat)

    async def start(self, specs: list[Spec], text: EncodedText, pictures: EncodedPictures | None) -> int:
        return await self._worker.run(self._start, specs, text, pictures)

    async def step(self, preview: bool) -> Step:
        return await self._worker.run(self._step, preview)

    @ray.method(num_returns=2)
    async def finish(self) -> tuple[Latents, Denoised]:
        return await self._worker.run(self._finish)

    async def abandon(self) -> None:
        await self._worker.run(self._abandon)

    def _start(self, specs: list[Spec], text: EncodedText, pictures: EncodedPictures | None) -> int:
        self._process.take_turn(specs)  # it ends in `_finish`, or in `_abandon` after a failure
        return self._engine.start(specs, text, pictures)

    def _step(self, preview: bool) -> Step:
        self._process.give_way(self._engine.release)
        return self._engine.step_and_preview() if preview else self._engine.step()

    def _finish(self) -> tuple[Latents, Denoised]:
        result = self._engine.finish()
        self._process.end_turn()
        return result

    def _abandon(self) -> None:
        try:
            self._engine.abandon()
        finally:
            self._process.end_turn()

    def _load(self, family: Family, seat: RankConfig) -> None:
        options = self._process.options
        if options.device == "cuda":
            # Ray shows a rank only its own GPU, but NCCL must see its peers'. Set before CUDA starts.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(seat.gpus_on_node)
        import torch

        from models.engines.denoise import DenoiseEngine
        from models.parallel.mesh import Mesh, join

        if options.device == "cuda" and torch.cuda.is_available():
            torch.cuda.set_device(seat.gpus_on_node.index(str(self._site.gpu)))
        mesh = Mesh()
        if seat.meeting:
            mesh = join(seat.rank, seat.cfg, seat.sequence, options.device, seat.meeting, self._listener)
        with contextlib.nullcontext() if options.compile is False else self._process.warm_up_turn():
            self._engine = DenoiseEngine(family, options, mesh)
