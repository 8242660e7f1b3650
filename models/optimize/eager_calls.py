"""Lets a compiled block call ordinary Python code, without a graph break.

The graph holds only a handle, which is one of its inputs. So all blocks share one graph, and what the code
does can change between requests with no recompile.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

_CALLS: "weakref.WeakValueDictionary[int, EagerCall]" = weakref.WeakValueDictionary()


class EagerCall:
    """Keep it as an attribute of its layer: as an argument of a `partial`, it would get its own graph."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._handle = torch.tensor([id(self)])
        _CALLS[id(self)] = self

    def project(self, x: torch.Tensor, width: int) -> torch.Tensor:
        """`function(x)`, which must be contiguous, and like `x` except that its last axis is `width`."""
        return _project(self._handle, x, width)

    def update(self, x: torch.Tensor, output: torch.Tensor) -> None:
        """`function(x, output)`, which changes `output` in place."""
        _update(self._handle, x, output)


@torch.library.custom_op("reelserve::project", mutates_args=())
def _project(handle: torch.Tensor, x: torch.Tensor, width: int) -> torch.Tensor:
    return _CALLS[int(handle)].function(x)


@_project.register_fake
def _projected_shape(handle: torch.Tensor, x: torch.Tensor, width: int) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], width)


@torch.library.custom_op("reelserve::update", mutates_args=("output",))
def _update(handle: torch.Tensor, x: torch.Tensor, output: torch.Tensor) -> None:
    _CALLS[int(handle)].function(x, output)
