"""How much arithmetic a stage does, and how fast this machine can multiply, to show the distance between."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from models import private_api
from models.check.measuring import synchronized_time
from models.optimize.cpu_kernels import has_bf16_vectors

SIDES = {"cpu": 2048, "cuda": 8192}


def matmul_rate(dtype: torch.dtype, device: str = "cpu") -> float:
    """FLOP a second: the best of ten square matmuls, by each kernel that our code could use."""
    side = SIDES[device]
    x, weight = torch.randn(2, side, side, dtype=dtype, device=device)
    kernels = [partial(torch.nn.functional.linear, x, weight)]
    if device == "cpu" and has_bf16_vectors():
        kernels.append(partial(private_api.onednn_linear, x, private_api.onednn_weight(weight), None))
    return 2 * side**3 / min(_seconds(kernel) for kernel in kernels * 10)


def count_flops(work: Callable[[], Any]) -> tuple[int, Any]:
    """Those of matmuls, convolutions and attention, and what `work` returned."""
    ops = torch.ops
    formulas = {
        ops.mkldnn._linear_pointwise: lambda x, weight, *_, **__: 2 * prod(x) * weight[0],
        ops.aten.mkldnn_convolution: lambda x, weight, *_, out_shape: 2 * prod(out_shape) * prod(weight[1:]),
        ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, *_, **__: 4 * prod(q) * k[2],
        ops.reelserve.onednn_attention: lambda q, k, *_, **__: 4 * prod(q) * k[1],
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        result = work()
    return counter.get_total_flops(), result


def _seconds(kernel: Callable[[], Any]) -> float:
    start = synchronized_time()
    kernel()
    return synchronized_time() - start
