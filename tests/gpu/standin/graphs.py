"""CUDA graphs. A replay runs the recorded operators on the recorded tensors, but no Python."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves

from tests.gpu.standin import state


class Graph:
    def __init__(self):
        self.calls = []

    def replay(self):
        for func, args, kwargs, kept in self.calls:
            for old, new in zip(tree_leaves(kept), tree_leaves(func(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.is_cuda and old is not new:
                    old.copy_(new)


@contextlib.contextmanager
def capture(graph, pool=None, capture_error_mode="global"):
    """CUDA refuses to wait in a capture. It allows a copy from the host, but a replay reads it anew."""
    device = state.device
    syncs, uploaded = device.syncs.copy(), device.h2d
    device.captured = graph.calls
    try:
        yield
    finally:
        device.captured = None
    if waits := device.syncs - syncs:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {dict(waits)}")
    if device.h2d != uploaded:
        raise AssertionError("the graph copies from host memory that it does not own")
