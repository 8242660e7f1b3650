"""The VaeDecoder deployment: turns latents into frames. It also encodes input pictures and videos."""

from collections.abc import AsyncIterator, Generator, Sequence
from typing import TYPE_CHECKING

from deployments.media.stored_inputs import StoredInputs
from deployments.planning.stage_setup import StageSetup
from deployments.runtime.stage_device import StageDevice
from deployments.runtime.worker import Worker
from deployments.scheduling.events import Running, Waiting
from deployments.scheduling.policy import Run
from deployments.scheduling.scheduler import Scheduler
from deployments.scheduling.ticket import PRIORITIES, Ticket, batch_volume
from models.families.protocol import Family, can_pause_decode
from models.loading.options import LoadOptions
from models.spec import Spec
from models.wire import EncodedPictures, Frames, Latents, Sound

if TYPE_CHECKING:
    from models.engines.vae import VaeEngine

MAX_PAUSED = 2


class VaeRun(Run):
    """A decode, whose steps are its frames, or the encoding of a request's inputs."""

    def __init__(self, ticket: Ticket, specs: list[Spec], frames: int) -> None:
        super().__init__(ticket, frames, batch_volume(specs) / specs[0].num_frames)
        self.specs, self.begun = specs, False

    def may_interrupt(self, other: "VaeRun") -> bool:
        """Two long decodes gain nothing from taking turns, and would fill the memory for paused ones."""
        urgency = PRIORITIES.index(self.ticket.priority) - PRIORITIES.index(other.ticket.priority)
        return urgency > 0 or self.work_left < other.work_left


def _load(family: Family, options: LoadOptions) -> "VaeEngine":
    from models.engines.vae import VaeEngine  # imported here, so that the builder never imports torch

    return VaeEngine(family, options)


class VaeDecoder:
    def __init__(self, family: Family, setup: StageSetup, worker: Worker) -> None:
        self._worker = worker
        self._device = StageDevice(setup, worker)
        with worker.loading():
            self._engine = _load(family, self._device.options)
        self._pauses = can_pause_decode(family)
        self._scheduler = Scheduler(self._admit)

    async def encode(self, specs: list[Spec], inputs: list[StoredInputs], ticket: Ticket) -> EncodedPictures:
        frames = sum(media.condition.frames for media in inputs[0].media)
        with self._scheduler.queued(run := VaeRun(ticket, specs, frames)):
            await self._scheduler.acquire(run)
            return await self._worker.run(self._encode, specs, inputs)

    async def decode(
        self, specs: list[Spec], latents: Latents, ticket: Ticket, part: int = 0, parts: int = 1
    ) -> AsyncIterator[Waiting | Running | Sound | Frames]:
        """Streams, so that muxing overlaps decoding. A pause or a cancel takes effect between chunks."""
        run, chunks = VaeRun(ticket, specs, specs[0].num_frames), self._decode(specs, latents, part, parts)
        with self._scheduler.queued(run):
            try:
                while True:
                    if self._scheduler.holder is not run:
                        yield Waiting()
                    await self._scheduler.acquire(run)
                    run.begun = True
                    yield Running()
                    while (chunk := await self._worker.run(next, chunks, None)) is not None:
                        yield chunk
                        run.steps_done += chunk.pixels.shape[1] if isinstance(chunk, Frames) else 0
                        if run.steps_done < run.steps and self._scheduler.is_preempted(run):
                            break
                    else:
                        return
                    self._scheduler.release(run)
            finally:
                self._worker.run_later(chunks.close)

    def _admit(self, runs: Sequence[VaeRun]) -> Sequence[VaeRun]:
        """A paused decode keeps its memory, so another starts only if both fit in the stage's budget."""
        begun = [run for run in runs if run.begun]
        if begun and (not self._pauses or len(begun) > MAX_PAUSED):
            return begun

        def may_begin(run: VaeRun) -> bool:
            batches = [each.specs for each in (*begun, run)]
            return all(map(run.may_interrupt, begun)) and self._device.fit_together(batches)

        return [run for run in runs if run.begun or not begun or may_begin(run)]

    def _encode(self, specs: list[Spec], inputs: list[StoredInputs]) -> EncodedPictures:
        with self._device.turn(specs):
            return self._engine.encode(specs, [each.load() for each in inputs])

    def _decode(
        self, specs: list[Spec], latents: Latents, part: int, parts: int
    ) -> Generator[Sound | Frames]:
        if budget := self._device.inherit_planned_budget():
            self._engine.tiling.budget = budget
        with self._device.turn(specs):
            yield from self._engine.decode(specs, latents, part, parts)
