"""The TextEncoder deployment."""

from typing import TYPE_CHECKING

from ray import serve

from deployments.worker import STAGE_OPTIONS, Worker, for_this_machine, loading
from models.families.protocol import Family
from models.options import LoadOptions
from models.spec import Spec
from models.wire import EncodedText

if TYPE_CHECKING:
    from models.engines.text import TextEngine


def _load(family: Family, options: LoadOptions) -> "TextEngine":
    from models.engines.text import TextEngine  # here, so that the builder does not load torch

    return TextEngine(family, for_this_machine(options))


@serve.deployment(**STAGE_OPTIONS)
class TextEncoder:
    def __init__(self, family: Family, options: LoadOptions) -> None:
        self._worker = Worker()
        with loading():
            self._engine = _load(family, options)

    async def encode(self, specs: list[Spec]) -> EncodedText:
        return await self._worker.run(self._engine.encode, specs)
