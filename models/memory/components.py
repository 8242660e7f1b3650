"""Reads the tensor shapes of a checkpoint's components, without loading any weights.

The shapes come from the safetensors headers or, failing that, from a model built on the meta device.
"""

import json
import math
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from models.errors import SetupError
from models.loading.checkpoint import Checkpoint
from models.loading.components.survey import Surveyed
from models.loading.weight_sizes import TensorInfo, component_tensors, file_tensors, has_weights, is_reachable
from models.memory import meta_model

_CHILD_TIMEOUT_S = 300
_meta_models: dict[str, dict[str, Any] | None] = {}  # a cache, keyed by library, class and config


@dataclass(frozen=True)
class Component:
    """One model of a pipeline, such as its transformer or its VAE."""

    name: str
    class_name: str
    config: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]

    def linear_layers(self) -> list[tuple[int, ...]]:
        """The weight shape, (out_features, in_features), of each linear layer inside a repeated block."""
        return [t.shape for name, t in self.tensors.items() if is_linear(name, t) and block_of(name)]

    def widths(self) -> tuple[int, int]:
        """The hidden size (the input width that most weights have) and the feed-forward size (the widest)."""
        weights: Counter[int] = Counter()
        for outputs, inputs in self.linear_layers():
            weights[inputs] += outputs * inputs
        return (weights.most_common(1)[0][0], max(weights)) if weights else (0, 0)

    def depth(self) -> int:
        """The number of blocks in the module list that holds the most weights."""
        lists: dict[str, Counter[str]] = {}
        for name, tensor in self.tensors.items():
            if block := block_of(name):
                lists.setdefault(block.rpartition(".")[0], Counter())[block] += math.prod(tensor.shape)
        return len(max(lists.values(), key=Counter.total, default=()))


def block_of(name: str) -> str | None:
    """The repeated block that a parameter is in: its name up to the first number, as in "encoder.block.7"."""
    parts = name.split(".")
    return next((".".join(parts[: at + 1]) for at, part in enumerate(parts) if part.isdigit()), None)


def is_linear(name: str, tensor: TensorInfo) -> bool:
    return len(tensor.shape) == 2 and name.endswith(".weight")


def read_components(
    checkpoint: Checkpoint,
    classes: Mapping[str, tuple[str, str]],
    wanted: list[str],
    surveyed: Surveyed | None = None,
    dtypes: Mapping[str, str] | None = None,
) -> dict[str, Component] | None:
    """`classes` maps each component to its library and class. None if a `wanted` one cannot be read.

    `surveyed` has the tensors of the components that come from other files, or stay quantised.
    `dtypes` decides which variant of each component's files is read.
    """
    configs = {name: read_config(checkpoint, name) for name in classes if has_weights(name)}
    keys = {name: json.dumps([*classes[name], config]) for name, config in configs.items()}
    found = {}
    for name in wanted:
        if (config := configs[name]) is None:
            return None
        if surveyed and name in surveyed:
            tensors = surveyed[name]
        else:
            tensors = component_tensors(checkpoint, name, (dtypes or {}).get(name, "fp32"))
        if tensors is None:
            # Describe all components at once: the other stages are estimated next, and a subprocess is slow
            # to start.
            if keys[name] not in _meta_models:
                _describe_on_meta_device([key for other, key in keys.items() if configs[other] is not None])
            if (built := _meta_models[keys[name]]) is None:
                return None
            config, tensors = built["config"], _tensors_of(built)
        found[name] = Component(name, classes[name][1], config, _without_tied(tensors, config))
    return found


def read_folder(folder: Checkpoint, name: str) -> Component | None:
    """A diffusers model that has a folder of its own, which need not be in any pipeline's index."""
    if (config := read_config(folder, "")) is None:
        return None
    tensors = file_tensors(folder, ["diffusion_pytorch_model.safetensors"])
    if tensors is None:
        key = json.dumps(["diffusers", config["_class_name"], config])
        if key not in _meta_models:
            _describe_on_meta_device([key])
        if (built := _meta_models[key]) is None:
            return None
        tensors = _tensors_of(built)
    return Component(name, config["_class_name"], config, tensors)


def read_config(checkpoint: Checkpoint, component: str) -> dict[str, Any] | None:
    """A component's config, or None if unavailable. The component "" is a plain transformers model."""
    name = f"{component}/config.json".lstrip("/")
    try:
        return checkpoint.json(name) if is_reachable(checkpoint, name) else None
    except SetupError:
        return None


def _tensors_of(built: Mapping[str, Any]) -> dict[str, TensorInfo]:
    return {key: TensorInfo(tuple(shape), *rest) for key, (shape, *rest) in built["tensors"].items()}


def _without_tied(tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]) -> dict[str, TensorInfo]:
    """Some files store a tied embedding twice, but it is loaded once."""
    copies = ("encoder.embed_tokens.weight",) if "shared.weight" in tensors else ()
    if config.get("tie_word_embeddings") and any("embed_tokens" in name for name in tensors):
        return {k: t for k, t in tensors.items() if k not in copies and not k.endswith("lm_head.weight")}
    return {name: tensor for name, tensor in tensors.items() if name not in copies}


def _describe_on_meta_device(keys: list[str]) -> None:
    keys = [key for key in dict.fromkeys(keys) if key not in _meta_models]
    if "torch" in sys.modules:  # a subprocess would only spend seconds importing torch again
        built = [meta_model.describe_model(*json.loads(key)) for key in keys]
    else:
        try:
            child = subprocess.run(
                [sys.executable, "-P", meta_model.__file__],
                input=f"[{','.join(keys)}]",
                capture_output=True,
                text=True,
                timeout=_CHILD_TIMEOUT_S,
                check=True,
            )
            built = json.loads(child.stdout)
        except (subprocess.SubprocessError, OSError, ValueError):
            built = [None] * len(keys)
    _meta_models.update(zip(keys, built, strict=True))
