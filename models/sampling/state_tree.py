"""Converts a sampler's state to JSON and arrays on the host, and back.

A state is a tree of dicts, lists and tuples, whose leaves are tensors, numpy values and plain values. Types
and memory layouts come back as they were, because they decide which kernels run and how results round.
"""

import math
from typing import Any

import numpy as np
import torch

from models.tensors import pack, unpack
from models.wire import Array, Arrays

_LEAVES = (type(None), bool, int, float, str, bytes, torch.Tensor, np.ndarray, np.generic)


def is_state(value: Any) -> bool:
    """Whether `encode_state` can take it."""
    if type(value) is dict:
        return is_state(list(value.items()))
    return all(map(is_state, value)) if type(value) in (list, tuple) else isinstance(value, _LEAVES)


def encode_state(state: Any, device: torch.device) -> tuple[Any, Arrays]:
    """The tree as JSON that names its arrays, and copies of those. `device` is the stage's."""
    arrays: Arrays = {}
    tensors: dict[int, Any] = {}  # by id, so that a tensor in two places is stored once

    def add(array: Array) -> str:
        arrays[name := f"state.{len(arrays)}"] = array
        return name

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in tensors:
                copy = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value)
                tensors[id(value)] = [add(pack(copy)), list(value.stride()), value.device.type == device.type]
            return {"tensor": tensors[id(value)]}
        if isinstance(value, np.ndarray | np.generic):
            name = add(Array(np.frombuffer(value.tobytes(), np.uint8), value.dtype.name, value.shape))
            return {"ndarray" if isinstance(value, np.ndarray) else "scalar": name}
        if isinstance(value, bytes):
            return {"bytes": add(Array(np.frombuffer(value, np.uint8), "uint8", (len(value),)))}
        if isinstance(value, dict):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [encode(item) for item in value]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if not isinstance(value, _LEAVES):
            raise TypeError(f"a sampler's state cannot hold a {type(value).__name__}")
        return value

    return encode(state), arrays


def decode_state(tree: Any, arrays: Arrays, device: torch.device) -> Any:
    """New tensors. Those that were on the stage's device go to `device`, and the others stay on the CPU."""
    tensors: dict[str, torch.Tensor] = {}

    def decode(node: Any) -> Any:
        match node:
            case {"tensor": [name, strides, on_device]}:
                if name not in tensors:
                    tensors[name] = _strided(unpack(arrays[name], device if on_device else "cpu"), strides)
                return tensors[name]
            case {"ndarray": name}:
                return np.frombuffer(arrays[name].data, arrays[name].dtype).reshape(arrays[name].shape).copy()
            case {"scalar": name}:
                return np.frombuffer(arrays[name].data, arrays[name].dtype)[0]
            case {"bytes": name}:
                return arrays[name].data.tobytes()
            case {"dict": pairs}:
                return {decode(key): decode(item) for key, item in pairs}
            case {"list": items}:
                return [decode(item) for item in items]
            case {"tuple": items}:
                return tuple(decode(item) for item in items)
            case {"float": text}:
                return float(text)
            case dict() | list():
                raise ValueError("it holds a kind of value that this version does not know")
        return node

    return decode(tree)


def _strided(tensor: torch.Tensor, strides: list[int]) -> torch.Tensor:
    if list(tensor.stride()) == strides:
        return tensor
    # A stride of 0 repeats one element, and torch refuses to write to such a view.
    distinct = tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]
    laid_out = torch.empty_strided(distinct.shape, strides, dtype=tensor.dtype, device=tensor.device)
    return laid_out.copy_(distinct).expand(tensor.shape)
