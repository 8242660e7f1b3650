"""CUDA graphs: a denoiser's whole forward pass is recorded once for each shape, then launched in one call.

That saves the time in which the GPU waits for Python, which counts where a step is short.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from models.private_api import tree_flatten, tree_map_only


@dataclass(frozen=True)
class Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]  # the graph reads these very tensors, and writes to those in `output`
    output: Any


class GraphedForward:
    """Takes the place of a model's `forward`. A call that was not recorded runs as before."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.replayed = False  # whether the last call was a replay
        self._forward: Callable[..., Any] = model.forward
        self._recordings: dict[Hashable, Recording] = {}
        self._is_recording = False
        # Only one graph runs at a time and its output is copied at once, so all can share their memory.
        self._pool = torch.cuda.graph_pool_handle()
        model.forward = self

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Only start-up records, because each graph keeps its memory for good."""
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        key = (str(structure), *((x.shape, x.dtype) if torch.is_tensor(x) else x for x in leaves))
        if self._is_recording and key not in self._recordings:
            self._recordings[key] = self._record(args, kwargs)
        recording = self._recordings.get(key)
        self.replayed = recording is not None
        if recording is None:
            return self._forward(*args, **kwargs)
        for kept, given in zip(recording.inputs, filter(torch.is_tensor, leaves), strict=True):
            kept.copy_(given)
        recording.graph.replay()
        return tree_map_only(torch.Tensor, torch.clone, recording.output)

    def _record(self, args: Any, kwargs: Any) -> Recording:
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        # Compiling and choosing kernels wait for the GPU, which a recording must not do.
        self._forward(*args, **kwargs)
        graph = torch.cuda.CUDAGraph()
        # Ray's and NCCL's threads may call CUDA meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            output = self._forward(*args, **kwargs)
        return Recording(graph, list(filter(torch.is_tensor, tree_flatten((args, kwargs))[0])), output)
