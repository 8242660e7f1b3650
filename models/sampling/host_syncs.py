"""Keeps a scheduler's step from waiting for the GPU, without changing its numbers.

diffusers' schedulers upload sigmas and noise with blocking copies, and UniPC checks a 2x2 solve for errors.
At each of those the host waits for the whole forward pass, and the GPU then idles until Python catches up.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def without_host_syncs(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return _Asynchronous() if device.type == "cuda" else contextlib.nullcontext()


class _Asynchronous(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.linalg.solve:  # a singular system gives NaN, which the step's own check finds
            return torch.linalg.solve_ex(*args, **kwargs).result
        if func is torch.Tensor.to and args[0].is_cpu and _names_a_gpu(*args[1:], *kwargs.values()):
            return args[0].pin_memory().to(*args[1:], **kwargs | {"non_blocking": True})
        return func(*args, **kwargs)


def _names_a_gpu(*arguments: Any) -> bool:
    return any(isinstance(each, torch.device) and each.type == "cuda" for each in arguments)
