"""Faster float32 matrix products on x86 CPUs."""

from functools import partial

import torch

_MAX_PARAMETERS = 10**9  # the packed weights are a second copy, since some models read the first
_TYPICAL_ROWS = 8


def pack_linears(model: torch.nn.Module) -> None:
    """Lay each weight out for oneDNN once. The default kernel does so on every call, which is most of
    the cost of a product with only a few rows."""
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    small = sum(weight.numel() for weight in model.parameters()) <= _MAX_PARAMETERS
    if not (x86 and small and torch.backends.mkldnn.is_available()):
        return
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            packed = torch.ops.mkldnn._reorder_linear_weight(module.weight.detach(), _TYPICAL_ROWS)
            module.forward = partial(_linear, packed, module.bias)  # type: ignore[method-assign]


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
