"""Sends large work on a CPU to oneDNN, which PyTorch ships but does not always choose or use well.

Its default for float32 linear layers, small 3-D convolutions and attention is up to 2.5 times slower on AMD
processors. In bf16 it reorders a linear layer's weight on every call.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from models import private_api
from models.optimize.eager_calls import EagerCall

_SMALLEST_WEIGHT = 2**18  # below this oneDNN's set-up costs more than it saves
_FEWEST_LOGITS = 2**17  # of one attention head, for the same reason
_LOGITS_AT_ONCE = 2**21  # few enough to stay in the processor's cache


def has_bf16_vectors() -> bool:
    """Whether bf16 matmuls run on AVX-512. With AMX instead, PyTorch's own kernels use that well."""
    has = torch.cpu.get_capabilities()
    return private_api.HAS_ONEDNN_LINEAR and bool(has.get("avx512_bf16")) and not has.get("amx_bf16")


def _suits(weight: torch.Tensor, dtype: torch.dtype = torch.float32) -> bool:
    plain = type(weight.data) is torch.Tensor  # not quantised
    return private_api.HAS_ONEDNN_LINEAR and plain and weight.is_cpu and weight.dtype == dtype


def speed_up_linear_layers(modules: Iterable[torch.nn.Module], *, prepack: bool = False) -> None:
    """`prepack` replaces bf16 weights with copies in oneDNN's layout. Read those with `to_dense`."""
    prepack = prepack and has_bf16_vectors()
    for layer in (layer for module in modules for layer in module.modules()):
        if type(layer) is not torch.nn.Linear or layer.weight.numel() < _SMALLEST_WEIGHT:
            continue
        if prepack and _suits(layer.weight, torch.bfloat16):
            layer.weight = torch.nn.Parameter(private_api.onednn_weight(layer.weight), requires_grad=False)
        elif not _suits(layer.weight):
            continue
        vars(layer).update(onednn=EagerCall(partial(_linear, layer)), forward=partial(_forward, layer))


def _forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    # The compiler would not cache a graph that takes a oneDNN tensor.
    return layer.onednn.project(x, layer.out_features) if torch.compiler.is_compiling() else _linear(layer, x)


def _linear(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    if not x.numel():
        return x.new_empty(*x.shape[:-1], layer.out_features)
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


@torch.library.custom_op("reelserve::onednn_attention", mutates_args=(), device_types="cpu")
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None = None) -> torch.Tensor:
    """Unmasked attention on [batch, tokens, heads, head size], with float32 logits as in flash attention."""
    if q.shape[1] * k.shape[1] < _FEWEST_LOGITS:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).contiguous()
    out, rows = _attention_shape(q, k, v), max(64, _LOGITS_AT_ONCE // k.shape[1])
    for item in range(len(q)):
        for head in range(q.shape[2]):
            keys = k[item, :, head].float() * (scale or q.shape[3] ** -0.5)
            values = v[item, :, head].contiguous()
            queries, outputs = q[item, :, head].split(rows), out[item, :, head].split(rows)
            for some, output in zip(queries, outputs, strict=True):
                logits = private_api.onednn_linear(some.float(), keys, None)
                output.copy_(torch.softmax(logits, 1, out=logits).to(v.dtype) @ values)
    return out


@attention.register_fake
def _attention_shape(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float | None = None
) -> torch.Tensor:
    return q.new_empty(*q.shape[:3], v.shape[3])
