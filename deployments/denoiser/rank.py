"""One rank of a denoiser: it holds the transformer, and takes a step when the coordinator says so."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from deployments.planning.stage_setup import StageSetup
from deployments.runtime.stage_device import StageDevice
from deployments.runtime.worker import Worker
from models.errors import Refused
from models.families.protocol import Family
from models.loading.options import LoadOptions
from models.spec import Spec
from models.wire import Denoised, EncodedPictures, EncodedText, Latents, SavedRun, Step

if TYPE_CHECKING:
    from models.parallel.mesh import Mesh

JoinMesh = Callable[[LoadOptions], "Mesh | None"]


class Rank:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def load_engine(self, family: Family, setup: StageSetup, index: int, join_mesh: JoinMesh) -> None:
        """`join_mesh` runs on the worker's thread before CUDA starts. It returns None for a lone rank."""
        self._is_first = index == 0
        self._device = StageDevice(setup, self._worker, is_rank=True)
        await self._worker.load(self._load, family, join_mesh)

    async def read_loras(self, spec: Spec) -> Refused | None:
        """Returns a refusal instead of raising it: ranks that fail differently are all replaced."""
        try:
            await self._worker.run(self._engine.read_loras, spec)
        except Refused as refusal:
            return refusal.with_traceback(None)
        return None

    async def start(
        self, specs: list[Spec], text: EncodedText, pictures: EncodedPictures | None, saved: SavedRun | None
    ) -> tuple[int, int]:
        """Returns the number of steps that are done already, and the total."""
        return await self._worker.run(self._start, specs, text, pictures, saved)

    async def step(self, preview: bool) -> Step:
        return await self._worker.run(self._step, preview)

    async def save(self) -> SavedRun | None:
        """All ranks have the same state, so only the first returns it."""
        return await self._worker.run(self._save)

    async def pause(self) -> SavedRun | None:
        """Like `save`, and frees the run's memory."""
        return await self._worker.run(self._pause)

    async def finish(self) -> tuple[Latents | None, Denoised]:
        """Only the first rank returns the latents."""
        return await self._worker.run(self._finish)

    async def abandon(self) -> None:
        await self._worker.run(self._abandon)

    def _load(self, family: Family, join_mesh: JoinMesh) -> None:
        options = self._device.options
        with self._worker.loading():
            mesh = join_mesh(options)
            # Imported here, so that the builder and the coordinator never import torch.
            from models.engines.denoise import DenoiseEngine
            from models.parallel.mesh import Mesh

            warms_up = options.compile is not False or options.warm_sizes or options.cuda_graphs
            with self._device.warm_up_turn() if warms_up else contextlib.nullcontext():
                self._engine = DenoiseEngine(family, options, mesh or Mesh())

    def _start(
        self, specs: list[Spec], text: EncodedText, pictures: EncodedPictures | None, saved: SavedRun | None
    ) -> tuple[int, int]:
        self._device.take_turn(specs)  # `_finish` or `_abandon` ends the turn
        steps = self._engine.start(specs, text, pictures, saved)
        return self._engine.steps_done, steps

    def _step(self, preview: bool) -> Step:
        self._device.yield_turn(self._engine.release)
        return self._engine.step_and_preview() if preview else self._engine.step()

    def _save(self) -> SavedRun | None:
        return self._engine.save() if self._is_first else None

    def _pause(self) -> SavedRun | None:
        saved = self._save()
        self._abandon()
        return saved

    def _finish(self) -> tuple[Latents | None, Denoised]:
        latents, report = self._engine.finish()
        self._device.end_turn()
        return latents if self._is_first else None, report

    def _abandon(self) -> None:
        try:
            self._engine.abandon()
        finally:
            self._device.end_turn()


class SingleRank:
    """A coordinator's `Ranks` when there is just one, in the coordinator's own process."""

    lost: str | None = None

    def __init__(self, worker: Worker) -> None:
        self._rank = Rank(worker)

    async def load(self, family: Family, setup: StageSetup) -> None:
        await self._rank.load_engine(family, setup, 0, lambda _: None)

    async def call(self, method: str, *arguments: Any) -> list[Any]:
        return [await getattr(self._rank, method)(*arguments)]
