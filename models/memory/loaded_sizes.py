"""Computes the size of a component's weights once loaded: cast, quantised, and with its LoRAs."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from models.loading.checkpoint import Checkpoint
from models.loading.options import LoadOptions, Lora
from models.loading.weight_sizes import TensorInfo, file_tensors
from models.memory.components import Component, block_of, is_linear
from models.memory.stage import ModuleSize

DENOISERS = ("transformer", "unet")


def module_size(component: Component, dtype: str, options: LoadOptions, *, whole: bool = False) -> ModuleSize:
    """`whole` marks a module that offload moves in one piece, never block by block."""
    blocks: Counter[str | None] = Counter()
    for name, tensor in component.tensors.items():
        if is_quantised(component, name, options):
            # One byte per weight, and a float32 scale per row.
            size = math.prod(tensor.shape) + 4 * tensor.shape[0]
        else:
            size = tensor.bytes("fp32" if _kept_in_float32(component, name, dtype) else dtype)
        blocks[None if whole else block_of(name)] += size
    outside, inside = blocks.pop(None, 0), blocks.total()
    adapters = sum(_lora_bytes(lora, component.name, dtype) for lora in options.loras.values())
    # Assume that a LoRA is spread evenly over the blocks.
    growth = 1 + adapters / inside if inside else 0
    largest = max(blocks.values(), default=0)
    return ModuleSize(
        component.name, outside + inside + adapters, int(inside * growth), int(largest * growth)
    )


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


def _lora_bytes(lora: Lora, component: str, dtype: str) -> int:
    def part(name: str) -> str:
        if name.startswith(("text_encoder_2.", "lora_te2_")):
            return "text_encoder_2"
        return "text_encoder" if name.startswith(("text_encoder.", "lora_te")) else "denoiser"

    experts = {"high": DENOISERS, "low": ("transformer_2",), "both": (*DENOISERS, "transformer_2")}
    own = "denoiser" if component in experts[lora.expert] else component
    if not own.startswith(("denoiser", "text_encoder")):
        return 0
    return sum(tensor.bytes(dtype) for name, tensor in _lora_tensors(lora).items() if part(name) == own)


def _lora_tensors(lora: Lora) -> Mapping[str, TensorInfo]:
    """Empty if its header cannot be read."""
    source = Path(lora.source)
    if source.is_file():
        return file_tensors(Checkpoint(str(source.parent.resolve())), [source.name]) or {}
    if source.is_dir():
        names = (
            [lora.weight_name] if lora.weight_name else sorted(p.name for p in source.glob("*.safetensors"))
        )
        return file_tensors(Checkpoint(str(source.resolve())), names[:1]) or {}
    return (
        file_tensors(Checkpoint(lora.source), [lora.weight_name or "pytorch_lora_weights.safetensors"]) or {}
    )
