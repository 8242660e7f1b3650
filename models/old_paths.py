"""Keeps the import paths of release 0.1 working for the types that a plug-in or a script has to name."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "models.card": "models.spec.card",
    "models.grid": "models.spec.grid",
    "models.checkpoint": "models.loading.checkpoint",
    "models.options": "models.loading.options",
    "models.noise": "models.sampling.noise",
}


class OldPathImporter(MetaPathFinder, Loader):
    """Importing an old path gives the module at the new one, so both hold the same classes."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
