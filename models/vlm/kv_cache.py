"""Merges, filters and copies transformers' KV caches as sequences enter and leave a batch.

Rows are padded on the left, so that their last tokens line up.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

_KNOWN = (DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer, DummyLayer)


def can_merge(cache: Any) -> bool:
    """False for any other layer type, subclasses included: it may hold state that `merge` would miss."""
    return all(type(layer) in _KNOWN for layer in cache.layers)


def merge(cache: Any, other: Any, width: int) -> None:
    """Appends the rows of `other` to `cache`. `width` is the token count of the longest row."""
    for layer, below in zip(cache.layers, other.layers, strict=True):
        for states, more in zip(_recurrent(layer), _recurrent(below), strict=True):
            states.update(
                {i: torch.cat([state, more[i]]) for i, state in states.items() if state is not None}
            )
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = _stack(layer.keys, below.keys), _stack(layer.values, below.values)
        _set_width(layer, width)


def keep_rows(cache: Any, rows: list[int], width: int) -> None:
    """Keeps only `rows`, and trims the padding down to `width` tokens."""
    for layer in cache.layers:
        for states in _recurrent(layer):
            states.update({i: state[rows] for i, state in states.items() if state is not None})
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = layer.keys[rows, :, -width:], layer.values[rows, :, -width:]
        _set_width(layer, width)


def can_crop(cache: Any) -> bool:
    """Whether every layer keeps every token, so that the cache also serves any prefix of its tokens."""
    return all(type(layer) is DynamicLayer for layer in cache.layers)


def row_view(cache: Any, row: int, length: int) -> Any:
    """One row of a cache that can be cropped, without its padding."""
    return _map_tensors(cache, lambda states: states[row : row + 1, :, -length:])


def prefix_view(cache: Any, length: int) -> Any:
    return _map_tensors(cache, lambda states: states[:, :, :length])


def copy_to(cache: Any, device: torch.device | str) -> Any:
    return _map_tensors(cache, lambda states: states.to(device, copy=True))


def size_bytes(cache: Any) -> int:
    sizes: list[int] = []
    _map_tensors(cache, lambda states: sizes.append(states.nbytes))
    return sum(sizes)


def _map_tensors(cache: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of the cache's structure, with each tensor replaced by `change(tensor)`."""

    def mapped(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: mapped(item) for key, item in value.items()}
        return change(value) if isinstance(value, torch.Tensor) else value

    result = copy.copy(cache)
    result.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in result.layers:
        vars(layer).update(mapped(vars(layer)))
    return result


def _recurrent(layer: Any) -> list[dict[int, Any]]:
    return [layer.conv_states, layer.recurrent_states] if isinstance(layer, LinearAttentionLayer) else []


def _stack(*states: torch.Tensor) -> torch.Tensor:
    length = max(state.shape[2] for state in states)
    return torch.cat([pad(state, (0, 0, length - state.shape[2], 0)) for state in states])


def _set_width(layer: Any, width: int) -> None:
    """Updates the token counter from which transformers sizes the attention mask.

    Only sliding-window and linear-attention layers have one, as they store fewer tokens than they saw.
    """
    if isinstance(layer, DynamicSlidingWindowLayer):
        layer.cumulative_length = width
    elif isinstance(layer, LinearAttentionLayer):
        layer.cumulative_length_linear.fill_(width)
