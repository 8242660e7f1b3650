"""Reads the tensors of a LoRA file into host memory, and hashes the bytes as they pass."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from io import BufferedReader

import torch

from models.errors import BadLora, LoraChanged
from models.loading.lora.header import opened, read_header
from models.loading.lora.keys import Key, parse_keys
from models.out_of_memory import is_out_of_memory
from models.spec.lora_file import LoraFile

_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_KEPT_EXACT = ("alpha", "dora_scale", "magnitude")  # rounding these would scale a whole layer wrongly


@dataclass(frozen=True)
class Contents:
    sha256: str
    keys: dict[str, Key]  # all of the file's
    tensors: dict[str, torch.Tensor]  # those that were wanted
    metadata: dict[str, str]


def read_keys(file: LoraFile) -> dict[str, Key]:
    with opened(file.path) as stream:
        return parse_keys(_unpickle(stream)) if file.path.endswith(_PICKLES) else read_header(stream).keys


def read(file: LoraFile, wanted: Callable[[Key], bool], dtype: torch.dtype | None) -> Contents:
    """With no `dtype`, tensors stay as they are stored."""
    try:
        with opened(file.path) as stream:
            reader = _read_pickle if file.path.endswith(_PICKLES) else _read_safetensors
            contents = reader(file, stream, wanted, dtype)
        if file.sha256 not in (None, contents.sha256):
            raise BadLora("its hash differs")
    except BadLora as error:
        if file.sha256 is None:
            raise
        # The ingress has made these same checks, so this is not the file that it saw.
        raise LoraChanged(
            f"lora {file.label!r} is not as it was when the request was accepted ({error}); "
            "it keeps changing, or this node's lora_dir is not the ingress's",
            "lora",
        ) from None
    for name, tensor in contents.tensors.items():
        if not tensor.float().isfinite().all():
            raise BadLora(f"{name} has values that are NaN, or too large for the model's dtype")
    return contents


def _read_safetensors(
    file: LoraFile, stream: BufferedReader, wanted: Callable[[Key], bool], dtype: torch.dtype | None
) -> Contents:
    header, tensors = read_header(stream), {}
    if file.sha256 and header.values() != file.values:  # a larger file would break the memory bound
        raise BadLora("its size differs")
    digest = hashlib.sha256(header.raw)
    for entry in header.entries:
        data, key = bytearray(entry.size), header.keys[entry.name]
        if stream.readinto(data) != entry.size:
            raise BadLora("it was cut short while it was read")
        digest.update(data)
        if wanted(key):
            stored = torch.frombuffer(data, dtype=getattr(torch, entry.dtype)).view(entry.shape)
            tensors[entry.name] = _cast(entry.name, key, stored, dtype)
    return Contents(digest.hexdigest(), header.keys, tensors, header.metadata)


def _read_pickle(
    file: LoraFile, stream: BufferedReader, wanted: Callable[[Key], bool], dtype: torch.dtype | None
) -> Contents:
    sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
    stream.seek(0)
    state = _unpickle(stream)
    keys = parse_keys(state)
    tensors = {name: _cast(name, key, state[name], dtype) for name, key in keys.items() if wanted(key)}
    return Contents(sha256, keys, tensors, {})


def _unpickle(stream: BufferedReader) -> dict[str, torch.Tensor]:
    try:
        state = torch.load(stream, map_location="cpu", weights_only=True)
        return {name: torch.as_tensor(value).detach() for name, value in state.items()}
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise BadLora("it is not a file of plain tensors; convert it to safetensors") from error


def _cast(name: str, key: Key, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if key.role != "alpha" and not tensor.is_floating_point():
        raise BadLora(f"{name} holds integers; a LoRA's tensors must be floats")
    return tensor.float() if key.role in _KEPT_EXACT else tensor.to(dtype or tensor.dtype)
