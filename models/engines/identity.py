"""Digests of all that decides a run's result. A saved run goes on only where every one is the same.

The device, the parallel layout, offload and attention are left out, since they change only the rounding.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from models.families.protocol import DenoiseStage, Family
from models.loading.loader import Loader
from models.spec import Spec
from models.wire import EncodedPictures, EncodedText

Identity = dict[str, str]  # its keys are the words that a warning uses


def model_identity(family: Family, stage: DenoiseStage, loader: Loader) -> Identity:
    card = family.card
    options = {f.name: getattr(family, f.name, None) for f in dataclasses.fields(family)}
    del options["checkpoint"], options["card"]
    # A card has it only if the model offers `timesteps` or `sigmas`.
    scheduler = card.scheduler_config or getattr(stage, "scheduler", None)
    configs = {name: getattr(module, "config", None) for name, module in loader.modules.items()}
    return {
        "dtype": loader.options.dtype,
        "quant": str(loader.options.quant),
        "denoiser weights": loader.weights_digest(),
        "denoiser config": _digest({name: _settings(config) for name, config in configs.items()}),
        "family options": _digest([card.family, options]),
        "scheduler config": _digest([_settings(scheduler), card.schedulers[:1], card.boundary_ratio]),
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


def _settings(config: object) -> dict[str, Any]:
    """Without diffusers' notes on where and how it was loaded."""
    items = config.items() if isinstance(config, Mapping) else ()
    return {key: value for key, value in items if not key.startswith(("_", "quantization_config"))}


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
