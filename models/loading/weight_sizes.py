"""The size of a checkpoint's weights, from safetensors headers. No weights are read or downloaded."""

import functools
import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub.utils import SafetensorsFileMetadata

from models.loading.checkpoint import INDEX, Checkpoint
from models.loading.variants import choose_weights

FLOAT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}
UNPACKED_AT_ONCE = 2**27  # the most numbers of a quantised weight that a layer unpacks together
_CAST_ON_LOAD = ("F64", "F32", "F16", "BF16")
_WEIGHTLESS = ("tokenizer", "scheduler", "processor", "feature_extractor", "guider")
_HUB_TIMEOUT_S = 5


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    stored: int  # bytes
    cast: bool  # loading converts it to the model's dtype
    quantised: bool = False  # it is in fp8 or GGUF blocks

    def bytes(self, dtype: str) -> int:
        """Its size when loaded as `dtype`; "auto" gives the stored size."""
        return math.prod(self.shape) * FLOAT_BYTES[dtype] if self.cast and dtype != "auto" else self.stored


def has_weights(component: str) -> bool:
    return not any(word in component for word in _WEIGHTLESS)


def component_bytes(checkpoint: Checkpoint, component: str, dtype: str) -> int | None:
    """A component's size as `dtype`, or None if unknown. The component "" is a transformers model."""
    return _total(component_tensors(checkpoint, component, dtype), dtype) if has_weights(component) else 0


def file_bytes(checkpoint: Checkpoint, names: Iterable[str], dtype: str) -> int | None:
    """The size of these safetensors files as `dtype`. None if a header cannot be read."""
    return _total(file_tensors(checkpoint, names), dtype)


def component_tensors(
    checkpoint: Checkpoint, component: str, dtype: str = "fp32"
) -> dict[str, TensorInfo] | None:
    """From the files of the variant that would be loaded as `dtype`."""
    if checkpoint.bundled:
        return None
    if component and (weights := choose_weights(checkpoint, component, dtype)):
        return None if weights.pickled else file_tensors(checkpoint, weights.names(checkpoint))
    folder = component and f"{component}/"
    for stem in ("diffusion_pytorch_model", "model") if component else ("model",):
        name = f"{folder}{stem}.safetensors"
        shards = [f"{folder}{shard}" for shard in _shards(checkpoint, f"{name}.index.json")]
        if (tensors := file_tensors(checkpoint, shards or [name])) is not None:
            return tensors
    return None


def file_tensors(checkpoint: Checkpoint, names: Iterable[str]) -> dict[str, TensorInfo] | None:
    try:
        with ThreadPoolExecutor(8) as pool:  # each shard on the hub costs a round trip
            headers = list(pool.map(functools.partial(_header, checkpoint), names))
    except Exception:  # absent, damaged, gated or offline: the hub client has a class for each
        return None
    return {
        name: TensorInfo(
            tuple(t.shape),
            t.data_offsets[1] - t.data_offsets[0],
            t.dtype in _CAST_ON_LOAD,
            t.dtype.startswith("F8_"),
        )
        for header in headers
        for name, t in header.tensors.items()
    }


def is_reachable(checkpoint: Checkpoint, name: str) -> bool:
    """False if the file is not cached and the Hub is offline. This avoids the Hub client's slow retries."""
    checkpoint = checkpoint.layout
    return checkpoint.local or _cached(checkpoint, name) is not None or _hub_answers(checkpoint)


def _total(tensors: dict[str, TensorInfo] | None, dtype: str) -> int | None:
    return None if tensors is None else sum(tensor.bytes(dtype) for tensor in tensors.values())


def _shards(checkpoint: Checkpoint, index: str) -> list[str]:
    if not is_reachable(checkpoint, index):
        return []
    try:
        return sorted(set(checkpoint.json(index)["weight_map"].values()))
    except (ValueError, KeyError):
        return []


def _header(checkpoint: Checkpoint, name: str) -> SafetensorsFileMetadata:
    if checkpoint.local:
        return hub.parse_local_safetensors_file_metadata(f"{checkpoint.source}/{checkpoint.path(name)}")
    if cached := _cached(checkpoint, name):
        return hub.parse_local_safetensors_file_metadata(cached)
    if not _hub_answers(checkpoint):
        raise ConnectionError("the hub does not answer")
    return _remote_header(checkpoint, name)


def _cached(checkpoint: Checkpoint, name: str) -> str | None:
    try:
        path = hub.try_to_load_from_cache(
            checkpoint.source, checkpoint.path(name), revision=checkpoint.revision
        )
    except ValueError:  # not a hub id
        return None
    return path if isinstance(path, str) else None


@functools.lru_cache(maxsize=256)
def _remote_header(checkpoint: Checkpoint, name: str) -> SafetensorsFileMetadata:
    return hub.parse_safetensors_file_metadata(
        checkpoint.source, checkpoint.path(name), revision=checkpoint.revision, timeout=4 * _HUB_TIMEOUT_S
    )


@functools.cache
def _hub_answers(checkpoint: Checkpoint) -> bool:
    try:
        url = hub.hf_hub_url(checkpoint.source, INDEX, revision=checkpoint.revision)
        hub.get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_S)
    except hub.errors.EntryNotFoundError:  # the model is there, and is not a diffusers pipeline
        return True
    except Exception:
        return False
    return True
