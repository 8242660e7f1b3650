"""Sends large float32 work on a CPU to oneDNN, which PyTorch ships but does not always choose.

Its default for linear layers, and for small 3-D convolutions, is up to 2.5 times slower on AMD processors.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import torch

from models import private_api

_SMALLEST_WEIGHT = 2**18  # below this oneDNN's set-up costs more than it saves


def _suits(weight: torch.Tensor) -> bool:
    plain = type(weight.data) is torch.Tensor  # not quantised
    return private_api.HAS_ONEDNN_LINEAR and plain and weight.is_cpu and weight.dtype == torch.float32


def speed_up_linear_layers(modules: Iterable[torch.nn.Module]) -> None:
    for layer in (layer for module in modules for layer in module.modules()):
        if (
            type(layer) is torch.nn.Linear
            and layer.weight.numel() >= _SMALLEST_WEIGHT
            and _suits(layer.weight)
        ):
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]


def _linear(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    if not x.numel():
        return torch.nn.functional.linear(x, layer.weight, layer.bias)
    return private_api.onednn_linear(x, layer.weight, layer.bias)


def conv3d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
) -> torch.Tensor:
    if _suits(weight):
        return torch.mkldnn_convolution(x, weight, bias, padding, stride, (1, 1, 1), 1)
    return torch.conv3d(x, weight, bias, stride, padding)
