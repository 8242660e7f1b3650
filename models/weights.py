"""The size of a checkpoint's weights, from safetensors headers. No weights are read or downloaded."""

from collections.abc import Iterable

import huggingface_hub as hub
from huggingface_hub.utils import SafetensorsFileMetadata

from models.checkpoint import Checkpoint

_FLOAT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
_CAST_ON_LOAD = ("F64", "F32", "F16", "BF16")
_WEIGHTLESS = ("tokenizer", "scheduler", "processor", "feature_extractor", "guider")


def component_bytes(checkpoint: Checkpoint, component: str, dtype: str) -> int | None:
    """Of a component, or with "" a transformers model, loaded as `dtype`. None without its headers."""
    if any(word in component for word in _WEIGHTLESS):
        return 0
    folder = component and f"{component}/"
    for stem in ("diffusion_pytorch_model", "model") if component else ("model",):
        name = f"{folder}{stem}.safetensors"
        shards = [f"{folder}{shard}" for shard in _shards(checkpoint, f"{name}.index.json")]
        if (size := file_bytes(checkpoint, shards or [name], dtype)) is not None:
            return size
    return None


def file_bytes(checkpoint: Checkpoint, names: Iterable[str], dtype: str) -> int | None:
    """Of these safetensors files loaded as `dtype`, or "auto" as stored. None if a header cannot be had."""
    total = 0
    for name in names:
        try:
            tensors = _header(checkpoint, name).tensors.values()
        except Exception:  # absent, damaged, gated or offline: the hub client has a class for each
            return None
        for tensor in tensors:
            start, end = tensor.data_offsets
            cast = dtype != "auto" and tensor.dtype in _CAST_ON_LOAD
            total += tensor.parameter_count * _FLOAT_BYTES[dtype] if cast else end - start
    return total


def _shards(checkpoint: Checkpoint, index: str) -> list[str]:
    try:
        return sorted(set(checkpoint.json(index)["weight_map"].values()))
    except (ValueError, KeyError):
        return []


def _header(checkpoint: Checkpoint, name: str) -> SafetensorsFileMetadata:
    if checkpoint.local:
        return hub.parse_local_safetensors_file_metadata(f"{checkpoint.source}/{name}")
    cached = hub.try_to_load_from_cache(checkpoint.source, name, revision=checkpoint.revision)
    if isinstance(cached, str):
        return hub.parse_local_safetensors_file_metadata(cached)
    return hub.parse_safetensors_file_metadata(checkpoint.source, name, revision=checkpoint.revision)
