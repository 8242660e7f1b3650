"""The TextEncoder deployment."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

from ray import serve

from deployments.planning.stage_setup import StageSetup
from deployments.runtime.stage_process import StageProcess
from deployments.runtime.worker import STAGE_OPTIONS, Worker, loading
from models.families.protocol import Family
from models.options import LoadOptions
from models.spec import Spec
from models.wire import EncodedText

if TYPE_CHECKING:
    from models.engines.text import TextEngine


def _load(family: Family, options: LoadOptions) -> "TextEngine":
    from models.engines.text import TextEngine  # here, so that the builder does not load torch

    return TextEngine(family, options)


@serve.deployment(**STAGE_OPTIONS)
class TextEncoder:
    def __init__(self, family: Family, setup: StageSetup) -> None:
        self._worker = Worker()
        self._process = StageProcess(setup)
        with loading(), self._process.warm_up_turn() if setup.options.cache_negative else nullcontext():
            self._engine = _load(family, self._process.options)

    async def encode(self, specs: list[Spec]) -> EncodedText:
        return await self._worker.run(self._encode, specs)

    def _encode(self, specs: list[Spec]) -> EncodedText:
        with self._process.turn(specs):
            return self._engine.encode(specs)
