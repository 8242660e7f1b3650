"""Prepacks linear weights for oneDNN, which speeds up float32 decoding on x86 CPUs."""

from functools import partial

import torch

from models import private_api

# Packing doubles the weights' memory: some models still read the original weights.
_MAX_PARAMETERS = 10**9
_TYPICAL_ROWS = 8


def pack_linears(model: torch.nn.Module) -> None:
    """Reorders each weight into oneDNN's layout once.

    The default kernel reorders it on every call, which is most of the cost when a batch has few rows.
    """
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    small = sum(weight.numel() for weight in model.parameters()) <= _MAX_PARAMETERS
    if not (x86 and small and torch.backends.mkldnn.is_available()):
        return
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            packed = private_api.onednn_weight(module.weight, _TYPICAL_ROWS)
            module.forward = partial(_linear, packed, module.bias)  # type: ignore[method-assign]


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    return private_api.onednn_linear(inputs, weight, bias)
