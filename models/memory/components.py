"""A checkpoint's components with their tensors' shapes: from safetensors headers, or else from configs."""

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
from models.loading.weight_sizes import TensorInfo, component_tensors, has_weights, is_reachable
from models.memory import outline

_CHILD_TIMEOUT_S = 300
_outlines: dict[str, dict[str, Any] | None] = {}  # by library, class and config


@dataclass(frozen=True)
class Component:
    name: str
    class_name: str
    config: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]

    def linear_layers(self) -> list[tuple[int, ...]]:
        """The outputs and inputs of each linear layer in a repeated block."""
        return [t.shape for name, t in self.tensors.items() if is_linear(name, t) and block_of(name)]

    def widths(self) -> tuple[int, int]:
        """The hidden size, which most weights read, and the feed-forward size, the widest input."""
        weights: Counter[int] = Counter()
        for outputs, inputs in self.linear_layers():
            weights[inputs] += outputs * inputs
        return (weights.most_common(1)[0][0], max(weights)) if weights else (0, 0)

    def depth(self) -> int:
        """The blocks in the list that holds the most weights."""
        lists: dict[str, Counter[str]] = {}
        for name, tensor in self.tensors.items():
            if block := block_of(name):
                lists.setdefault(block.rpartition(".")[0], Counter())[block] += math.prod(tensor.shape)
        return len(max(lists.values(), key=Counter.total, default=()))


def block_of(name: str) -> str | None:
    """A parameter's name up to its first numeric part, such as "encoder.block.7"."""
    parts = name.split(".")
    return next((".".join(parts[: at + 1]) for at, part in enumerate(parts) if part.isdigit()), None)


def is_linear(name: str, tensor: TensorInfo) -> bool:
    return len(tensor.shape) == 2 and name.endswith(".weight")


def read_components(
    checkpoint: Checkpoint, classes: Mapping[str, tuple[str, str]], wanted: list[str]
) -> dict[str, Component] | None:
    """`classes` has each component's library and class. None if one of the `wanted` is unknown."""
    configs = {name: read_config(checkpoint, name) for name in classes if has_weights(name)}
    keys = {name: json.dumps([*classes[name], config]) for name, config in configs.items()}
    found = {}
    for name in wanted:
        if (config := configs[name]) is None:
            return None
        tensors = component_tensors(checkpoint, name)
        if tensors is None:
            if keys[name] not in _outlines:  # the other stages will be asked for next: one child serves all
                _build([key for other, key in keys.items() if configs[other] is not None])
            if (built := _outlines[keys[name]]) is None:
                return None
            config = built["config"]
            tensors = {
                key: TensorInfo(tuple(shape), *rest) for key, (shape, *rest) in built["tensors"].items()
            }
        found[name] = Component(name, classes[name][1], config, _without_tied(tensors, config))
    return found


def read_config(checkpoint: Checkpoint, component: str) -> dict[str, Any] | None:
    """With "", that of a transformers model. None if it cannot be had."""
    name = f"{component}/config.json".lstrip("/")
    try:
        return checkpoint.json(name) if is_reachable(checkpoint, name) else None
    except SetupError:
        return None


def _without_tied(tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]) -> dict[str, TensorInfo]:
    """Some files store a tied embedding twice, but it is loaded once."""
    copies = ("encoder.embed_tokens.weight",) if "shared.weight" in tensors else ()
    if config.get("tie_word_embeddings") and any("embed_tokens" in name for name in tensors):
        return {k: t for k, t in tensors.items() if k not in copies and not k.endswith("lm_head.weight")}
    return {name: tensor for name, tensor in tensors.items() if name not in copies}


def _build(keys: list[str]) -> None:
    keys = [key for key in dict.fromkeys(keys) if key not in _outlines]
    if "torch" in sys.modules:  # a child would only spend seconds on importing it again
        built = [outline.outline(*json.loads(key)) for key in keys]
    else:
        try:
            child = subprocess.run(
                [sys.executable, "-P", outline.__file__],
                input=f"[{','.join(keys)}]",
                capture_output=True,
                text=True,
                timeout=_CHILD_TIMEOUT_S,
                check=True,
            )
            built = json.loads(child.stdout)
        except (subprocess.SubprocessError, OSError, ValueError):
            built = [None] * len(keys)
    _outlines.update(zip(keys, built, strict=True))
