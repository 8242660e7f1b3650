"""Stores the linear layers of the denoiser's blocks in 8 bits. Its embedders and head stay as they are."""

import torch

from models.errors import SetupError
from models.loading import Loader


def quantise(loader: Loader) -> None:
    name = loader.options.quant
    if name is None:
        return
    try:
        from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, quantize_
    except ImportError as error:
        raise SetupError("quant needs torchao: run pip install '.[quant]' in the project") from error
    config = Int8WeightOnlyConfig if name == "int8" else Float8WeightOnlyConfig
    denoisers = [m for part, m in loader.modules.items() if part.startswith(("transformer", "unet"))]
    if not any(_in_a_block(layer, path) for module in denoisers for path, layer in module.named_modules()):
        raise SetupError(f"quant: {loader.checkpoint.source} has no layers that can be quantised; remove it")
    for module in denoisers:
        # The default would change global compiler and matmul precision settings.
        quantize_(module, config(set_inductor_config=False), _in_a_block)


def _in_a_block(layer: torch.nn.Module, path: str) -> bool:
    numbered = any(part.isdigit() for part in path.split(".")[:2]) or path.startswith("mid_block")
    return type(layer) is torch.nn.Linear and numbered and "lora_" not in path
