"""Finds the family that serves a checkpoint.

A family is one model architecture, such as Wan or FLUX. Each is a package here with `PIPELINES`, the
diffusers classes that it serves, and `open_family(checkpoint, options)`. If its checkpoints have no
model_index.json, it also has `recognises(checkpoint)`.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from models.errors import SetupError
from models.families.protocol import Family
from models.loading.checkpoint import INDEX, Checkpoint
from models.loading.other_layouts import explain_missing_index

Opener = Callable[[Checkpoint, Mapping[str, Any]], Family]


def find_family(
    checkpoint: Checkpoint, name: str = "auto", options: Mapping[str, Any] | None = None
) -> Family:
    """`name` is "auto", a built-in family, or MODULE:FUNCTION for a function like `open_family`."""
    opener = _import_opener(name) if ":" in name else _built_in(checkpoint, name).open_family
    family = opener(checkpoint, options or {})
    if not isinstance(family, Family):
        raise SetupError(f"family {name} returned {type(family).__name__}; it must return a Family")
    return family


def check_options(family: str, options: Mapping[str, Any], valid: tuple[str, ...] = ()) -> None:
    if unknown := sorted(set(options) - set(valid)):
        raise SetupError(
            f"options: the {family} family has no {', '.join(unknown)}; valid: {', '.join(valid) or 'none'}"
        )


def _built_in(checkpoint: Checkpoint, name: str) -> ModuleType:
    names = [m.name for m in pkgutil.iter_modules(__path__) if m.ispkg and m.name != "common"]
    if name not in (*names, "auto"):
        raise SetupError(f"family {name!r} is unknown; valid: auto, {', '.join(names)} or MODULE:FUNCTION")
    modules = [importlib.import_module(f"{__name__}.{each}") for each in names if name in (each, "auto")]
    for module in modules:
        if hasattr(module, "recognises") and (name != "auto" or module.recognises(checkpoint)):
            return module
    if checkpoint.file(INDEX) is None:
        raise SetupError(explain_missing_index(checkpoint))
    pipeline = checkpoint.json(INDEX).get("_class_name")
    for module in modules:
        if name != "auto" or pipeline in module.PIPELINES:
            return module
    return importlib.import_module(f"{__name__}.generic")  # it refuses what it cannot run


def _import_opener(path: str) -> Opener:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(f"family {path} cannot be imported: {error}") from error
