"""Estimates a VLM's memory: its weights, its KV cache, and the activations of a prefill."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from models.loading.checkpoint import Checkpoint
from models.loading.weight_sizes import FLOAT_BYTES
from models.memory.components import read_components, read_config

FLOAT32 = 4
# Assumed length of one prefill: a part of a prompt, or the patches of its images.
_PREFILL_TOKENS = 4096
_ROWS = 16  # the default `max_batch`
_QWEN = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_key_value_heads")
# The models that `auto` chooses from, listed so that planning needs no network: parameter count, stored dtype
# and dimensions.
_KNOWN: dict[str, tuple[int, str, dict[str, int]]] = {
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": (
        257 * 10**6,
        "fp32",
        dict(zip(_SIZES, (30, 576, 1536, 3), strict=True), head_dim=64),
    ),
    "Qwen/Qwen3.5-2B": (
        2280 * 10**6,
        "bf16",
        dict(zip(_SIZES, (24, 2048, 6144, 2), strict=True), **_QWEN, linear_num_value_heads=16),
    ),
    "Qwen/Qwen3.5-4B": (
        4660 * 10**6,
        "bf16",
        dict(zip(_SIZES, (32, 2560, 9216, 4), strict=True), **_QWEN, linear_num_value_heads=32),
    ),
}
_DTYPES = {"bfloat16": "bf16", "float16": "fp16"}


def vlm_memory(
    source: str, revision: str | None, dtype: str, max_batch_tokens: int
) -> tuple[int, int] | None:
    """Returns the bytes of weights, and of working memory with a full KV cache.

    None if the checkpoint's files are unavailable. The `dtype` "auto" means the checkpoint's dtype.
    """
    if source in _KNOWN and not Path(source).is_dir():
        parameters, stored, text = _KNOWN[source]
        itemsize = FLOAT_BYTES[stored if dtype == "auto" else dtype]
        return parameters * itemsize, _working_bytes(text, itemsize, max_batch_tokens)
    checkpoint = Checkpoint(str(Path(source).resolve()) if Path(source).is_dir() else source, revision)
    if (config := read_config(checkpoint, "")) is None:
        return None
    class_name = (config.get("architectures") or [""])[0]
    if not (found := read_components(checkpoint, {"": ("transformers", class_name)}, [""])):
        return None
    model = found[""]
    if dtype == "auto":
        inner = config.get("text_config") or {}
        names = (part.get(key) for part in (config, inner) for key in ("dtype", "torch_dtype"))
        dtype = _DTYPES.get(next(filter(None, names), ""), "fp32")
    width, feed_forward = model.widths()
    # A config file leaves out the values that equal its class's defaults.
    shapes = {"hidden_size": width, "intermediate_size": feed_forward, "num_hidden_layers": model.depth()}
    text = shapes | (model.config.get("text_config") or dict(model.config))
    weights = sum(tensor.bytes(dtype) for tensor in model.tensors.values())
    return weights, _working_bytes(text, FLOAT_BYTES[dtype], max_batch_tokens)


def _working_bytes(text: Mapping[str, Any], itemsize: int, tokens: int) -> int:
    width, layers = text["hidden_size"], text["num_hidden_layers"]
    heads = text.get("num_attention_heads") or 1
    keys = (text.get("num_key_value_heads") or heads) * (text.get("head_dim") or width // heads)
    if kinds := text.get("layer_types"):
        recurrent = kinds.count("linear_attention")
    else:
        recurrent = layers - layers // text.get("full_attention_interval", 1)
    # Count one extra layer, because the cache grows by copying one layer at a time.
    cache = tokens * 2 * (layers - recurrent + 1) * keys * itemsize
    state = text.get("linear_num_value_heads", 0) * text.get("linear_key_head_dim", 0)
    states = _ROWS * recurrent * state * text.get("linear_value_head_dim", 0) * FLOAT32
    prefill = min(tokens, _PREFILL_TOKENS) * (6 * width + 3 * text["intermediate_size"]) * FLOAT32
    return cache + states + prefill
