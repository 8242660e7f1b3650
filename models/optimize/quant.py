"""Quantises the linear layers in the denoiser's blocks to 8 bits with torchao, and no other layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from models.errors import SetupError

if TYPE_CHECKING:
    from models.loading.loader import Loader

DENOISERS = ("transformer", "unet")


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


def dequantize(weight: torch.Tensor) -> torch.Tensor:
    """A plain tensor, whether `quant` or the weight's file quantised it, or neither."""
    return weight.dequantize() if hasattr(weight, "__tensor_flatten__") else weight


def inner_tensors(weight: Any) -> list[torch.Tensor]:
    """A quantised weight's data and scales; none for a plain tensor."""
    names = weight.__tensor_flatten__()[0] if hasattr(weight, "__tensor_flatten__") else ()
    return [getattr(weight, name) for name in names]


def _config(name: str) -> Any:
    try:
        from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig
    except ImportError as error:
        raise SetupError("quant needs torchao: run pip install '.[quant]' in the project") from error
    # The default would change global compiler and matmul precision settings.
    return (Int8WeightOnlyConfig if name == "int8" else Float8WeightOnlyConfig)(set_inductor_config=False)


def _is_quantised(layer: torch.nn.Module) -> bool:
    return isinstance(layer, torch.nn.Linear) and hasattr(layer.weight, "__tensor_flatten__")


def _in_a_block(layer: torch.nn.Module, path: str) -> bool:
    numbered = any(part.isdigit() for part in path.split(".")[:2]) or path.startswith("mid_block")
    return type(layer) is torch.nn.Linear and numbered
