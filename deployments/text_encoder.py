"""The TextEncoder deployment: turns prompts into embeddings."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from deployments.media.stored_inputs import StoredInputs
from deployments.planning.stage_setup import StageSetup
from deployments.runtime.stage_device import StageDevice
from deployments.runtime.worker import Worker
from deployments.scheduling.policy import Run
from deployments.scheduling.scheduler import Scheduler
from deployments.scheduling.ticket import Ticket, batch_volume
from models.families.protocol import Family
from models.loading.options import LoadOptions
from models.spec import Spec
from models.wire import EncodedText

if TYPE_CHECKING:
    from models.engines.text import TextEngine


def _load(family: Family, options: LoadOptions) -> "TextEngine":
    from models.engines.text import TextEngine  # imported here, so that the builder never imports torch

    return TextEngine(family, options)


class TextEncoder:
    def __init__(self, family: Family, setup: StageSetup, worker: Worker) -> None:
        self._worker = worker
        self._device = StageDevice(setup, worker)
        self._scheduler: Scheduler[Run] = Scheduler()
        with worker.loading(), self._device.warm_up_turn() if setup.options.cache_negative else nullcontext():
            self._engine = _load(family, self._device.options)

    async def encode(
        self, specs: list[Spec], ticket: Ticket, inputs: Sequence[StoredInputs] = ()
    ) -> EncodedText:
        # A prompt costs the same whatever it is for, so the work that it holds up decides what is short.
        with self._scheduler.queued(run := Run(ticket, 1, specs[0].steps * batch_volume(specs))):
            await self._scheduler.acquire(run)
            return await self._worker.run(self._encode, specs, inputs)

    def _encode(self, specs: list[Spec], inputs: Sequence[StoredInputs]) -> EncodedText:
        with self._device.turn(specs):
            return self._engine.encode(specs, [each.load() for each in inputs])
