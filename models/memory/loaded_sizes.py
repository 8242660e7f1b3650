"""Computes the size of a component's weights once loaded: cast and quantised."""

import math
from collections import Counter

from models.loading.options import LoadOptions
from models.memory.components import Component, block_of, is_linear
from models.memory.stage import BlockSize, ModuleSize

DENOISERS = ("transformer", "unet")


def module_size(component: Component, dtype: str, options: LoadOptions, *, whole: bool = False) -> ModuleSize:
    """`whole` marks a module that offload moves in one piece, never block by block."""
    blocks: Counter[str | None] = Counter()
    matrices: Counter[str | None] = Counter()  # it must agree with models/parallel/weight_shards.py
    for name, tensor in component.tensors.items():
        if is_quantised(component, name, options):
            # One byte per weight, and a float32 scale per row.
            size = math.prod(tensor.shape) + 4 * tensor.shape[0]
        else:
            size = tensor.bytes("fp32" if _kept_in_float32(component, name, dtype) else dtype)
        blocks[None if whole else block_of(name)] += size
        matrices[block_of(name)] += size if name.endswith(".weight") and len(tensor.shape) > 1 else 0
    outside, inside = blocks.pop(None, 0), blocks.total()
    sizes = tuple(BlockSize(size, matrices[block]) for block, size in blocks.items())
    return ModuleSize(component.name, outside + inside, inside, max(blocks.values(), default=0), blocks=sizes)


def is_quantised(component: Component, name: str, options: LoadOptions) -> bool:
    """Whether `quant` applies to this tensor. It must agree with models/optimize/quant.py."""
    if not (options.quant and component.name.startswith(DENOISERS)):
        return False
    in_block = any(part.isdigit() for part in name.split(".")[:2]) or name.startswith("mid_block")
    return in_block and is_linear(name, component.tensors[name])


def _kept_in_float32(component: Component, name: str, dtype: str) -> bool:
    """Whether the tensor is in its class's `_keep_in_fp32_modules`. Only the large cases are listed."""
    if "T5" in component.class_name:
        return dtype == "fp16" and ".wo." in name
    return component.class_name.startswith("Wan") and "time_embedder" in name
