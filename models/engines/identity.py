"""Digests of all that decides a run's result. A saved run goes on only where every one is the same.

The device, the parallel layout, offload and attention are left out, since they change only the rounding.
"""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from models.errors import SetupError
from models.families.protocol import Family
from models.loading.loader import Loader
from models.spec import Spec
from models.wire import EncodedPictures, EncodedText

Identity = dict[str, str]  # its keys are the words that a warning uses


def model_identity(family: Family, loader: Loader) -> Identity:
    card = family.card
    options = {f.name: getattr(family, f.name, None) for f in dataclasses.fields(family)}
    del options["checkpoint"], options["card"]
    configs = {name: getattr(module, "config", None) for name, module in loader.modules.items()}
    return {
        "dtype": loader.options.dtype,
        "quant": str(loader.options.quant),
        "denoiser weights": loader.weights_digest(),
        "denoiser config": _digest({name: _settings(config) for name, config in configs.items()}),
        "family options": _digest([card.family, options]),
        "scheduler config": _digest([_scheduler_config(family), card.schedulers[:1], card.boundary_ratio]),
    }


def request_identity(
    specs: Sequence[Spec], text: EncodedText, pictures: EncodedPictures | None, loras: object
) -> Identity:
    # `loras` has the files' hashes, and a file's path may differ between nodes.
    requests = [dataclasses.replace(spec, lora_files=()) for spec in specs]
    return {
        "request": _digest([requests, bool(text.negatives)]),
        "text encoder weights": text.weights,
        "picture encoder weights": pictures.weights if pictures else "",
        "LoRAs": _digest(loras),
    }


def _scheduler_config(family: Family) -> dict[str, Any]:
    config = family.card.scheduler_config
    if family.card.schedulers and not config:  # a card needs it only if it offers `timesteps` or `sigmas`
        with contextlib.suppress(SetupError):  # a plug-in's checkpoint may have no such file
            config = family.checkpoint.config("scheduler")
    return _settings(config)


def _settings(config: object) -> dict[str, Any]:
    """Without diffusers' notes on where it was loaded from, and by which version."""
    return {k: v for k, v in config.items() if not k.startswith("_")} if isinstance(config, Mapping) else {}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(_canonical(value), sort_keys=True).encode()).hexdigest()


def _canonical(value: Any) -> Any:
    """JSON that is the same in every process, and after a job has been stored: 8.0 becomes 8."""
    if dataclasses.is_dataclass(value):
        value = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(_digest, value))
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str | int | float | None):
        return value
    return str(value) if isinstance(value, PurePath) else type(value).__name__  # a repr may hold an address
