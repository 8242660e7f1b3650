"""Join and split the caches of running sequences. Rows are padded on the left, so they end together."""

from typing import Any

import torch
from torch.nn.functional import pad
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

_KNOWN = (DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer, DummyLayer)


def can_join(cache: Any) -> bool:
    """A subclass keeps state that this file does not know of."""
    return all(type(layer) in _KNOWN for layer in cache.layers)


def join(cache: Any, other: Any, width: int) -> None:
    """Put the rows of `other` below those of `cache`. The longest of them has `width` tokens."""
    for layer, below in zip(cache.layers, other.layers, strict=True):
        for states, more in zip(_recurrent(layer), _recurrent(below), strict=True):
            states.update(
                {i: torch.cat([state, more[i]]) for i, state in states.items() if state is not None}
            )
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = _stack(layer.keys, below.keys), _stack(layer.values, below.values)
        _set_width(layer, width)


def keep(cache: Any, rows: list[int], width: int) -> None:
    """Drop the other rows, and the padding that only they needed."""
    for layer in cache.layers:
        for states in _recurrent(layer):
            states.update({i: state[rows] for i, state in states.items() if state is not None})
        if getattr(layer, "keys", None) is not None:
            layer.keys, layer.values = layer.keys[rows, :, -width:], layer.values[rows, :, -width:]
        _set_width(layer, width)


def _recurrent(layer: Any) -> list[dict[int, Any]]:
    return [layer.conv_states, layer.recurrent_states] if isinstance(layer, LinearAttentionLayer) else []


def _stack(*states: torch.Tensor) -> torch.Tensor:
    length = max(state.shape[2] for state in states)
    return torch.cat([pad(state, (0, 0, length - state.shape[2], 0)) for state in states])


def _set_width(layer: Any, width: int) -> None:
    """These layers hold less than they have seen, so they count for the attention mask."""
    if isinstance(layer, DynamicSlidingWindowLayer):
        layer.cumulative_length = width
    elif isinstance(layer, LinearAttentionLayer):
        layer.cumulative_length_linear.fill_(width)
