"""Quantises the linear layers in the denoiser's blocks to 8 bits with torchao, and no other layers.

`int8` and `fp8` store the weights in 8 bits. Their `-dynamic` forms also quantise each token's activations,
so that the matmuls run in 8 bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.functional import linear, pad

from models.errors import SetupError

if TYPE_CHECKING:
    from models.loading.loader import Loader
    from models.loading.options import LoadOptions

DENOISERS = ("transformer", "unet")
INT8_SPARE_ROWS = 16  # CUDA's int8 matmul needs more rows than this
FP8_CAPABILITY = (8, 9)


def quantise_on_load(name: str, meta_model: torch.nn.Module) -> Any:
    """The `quantization_config` with which diffusers quantises each layer as it reads it."""
    config = _config(name)
    from diffusers import TorchAoConfig

    layers = [
        (path, layer) for path, layer in meta_model.named_modules() if isinstance(layer, torch.nn.Linear)
    ]
    return TorchAoConfig(config, [f"{path}.weight" for path, layer in layers if not _in_a_block(layer, path)])


def quantise(loader: Loader) -> None:
    """Quantises, a layer at a time, the denoisers that `Loader.model` did not read itself."""
    if loader.options.quant is None:
        return
    config = _config(loader.options.quant)
    from torchao.quantization import quantize_

    denoisers = [module for part, module in loader.modules.items() if part.startswith(DENOISERS)]
    layers = [layer for m in denoisers for path, layer in m.named_modules() if _in_a_block(layer, path)]
    if not layers:
        raise SetupError(f"quant: {loader.checkpoint.source} has no layers that can be quantised; remove it")
    for layer in layers:
        if not _is_quantised(layer):
            quantize_(layer.to(loader.device) if loader.options.offload == "none" else layer, config)
        if loader.options.quant == "int8-dynamic":
            layer.forward = partial(_with_spare_rows, layer)


def quantise_layer(loader: Loader, path: str, layer: Any, weight: torch.Tensor) -> torch.Tensor | None:
    """`weight` as `quant` stores it in this layer of a denoiser, or None if that leaves the layer alone."""
    if loader.options.quant is None or not _in_a_block(layer, path):
        return None
    config = _config(loader.options.quant)
    from torchao.quantization import quantize_

    scratch = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    scratch.weight = torch.nn.Parameter(weight.to(loader.weights_device, layer.weight.dtype), False)
    quantize_(scratch, config)
    return scratch.weight


def check_device(options: LoadOptions, device: torch.device) -> None:
    """Refuses a dynamic form that cannot run here, before any weight is read."""
    if (
        options.quant == "int8-dynamic" and options.dtype == "fp16"
    ):  # torchao's unscaled product would overflow
        raise SetupError("quant: int8-dynamic needs dtype: bf16 or fp32, not fp16")
    if options.quant != "fp8-dynamic":
        return
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < FP8_CAPABILITY:
        raise SetupError("quant: fp8-dynamic needs an Ada or Hopper GPU, or a later one; try int8-dynamic")
    if options.dtype != "bf16":
        raise SetupError(f"quant: fp8-dynamic needs dtype: bf16, not {options.dtype}")


def _with_spare_rows(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    """A modulation layer or a short prompt has few rows. Always adding some keeps to one compiled graph."""
    rows = pad(x.flatten(0, -2), (0, 0, 0, INT8_SPARE_ROWS))
    return linear(rows, layer.weight, layer.bias)[:-INT8_SPARE_ROWS].unflatten(0, x.shape[:-1])


def dequantize(weight: torch.Tensor) -> torch.Tensor:
    """A plain tensor, whether `quant` or the weight's file quantised it, or neither."""
    return weight.dequantize() if hasattr(weight, "__tensor_flatten__") else weight


def inner_tensors(weight: Any) -> list[torch.Tensor]:
    """A quantised weight's data and scales; none for a plain tensor."""
    names = weight.__tensor_flatten__()[0] if hasattr(weight, "__tensor_flatten__") else ()
    return [getattr(weight, name) for name in names]


def assembler(weight: Any) -> Callable[[Sequence[torch.Tensor]], torch.Tensor]:
    """Makes a weight like this one from copies of its `inner_tensors`, or from one copy of a plain one."""
    if not hasattr(weight, "__tensor_flatten__"):
        return lambda tensors: tensors[0]
    kind, (names, context), layout = (
        type(weight),
        weight.__tensor_flatten__(),
        (weight.shape, weight.stride()),
    )
    return lambda tensors: kind.__tensor_unflatten__(dict(zip(names, tensors, strict=True)), context, *layout)


def _config(name: str) -> Any:
    try:
        from torchao import quantization as ao
    except ImportError as error:
        raise SetupError("quant needs torchao: run pip install '.[quant]' in the project") from error
    configs: dict[str, Callable[..., Any]] = {
        "int8": ao.Int8WeightOnlyConfig,
        "fp8": ao.Float8WeightOnlyConfig,
        "int8-dynamic": ao.Int8DynamicActivationInt8WeightConfig,
        # Without a lower bound, a row of zeros would get a scale of 0 and turn into NaN.
        "fp8-dynamic": partial(
            ao.Float8DynamicActivationFloat8WeightConfig, granularity=ao.PerRow(), activation_value_lb=1e-12
        ),
    }
    # The default would change global compiler and matmul precision settings.
    return configs[name](set_inductor_config=False)


def _is_quantised(layer: torch.nn.Module) -> bool:
    return isinstance(layer, torch.nn.Linear) and hasattr(layer.weight, "__tensor_flatten__")


def _in_a_block(layer: torch.nn.Module, path: str) -> bool:
    numbered = any(part.isdigit() for part in path.split(".")[:2]) or path.startswith("mid_block")
    return type(layer) is torch.nn.Linear and numbered
