"""A saved run as one safetensors file, with a format number and a checksum. It does not import torch.

Each array is stored as bytes, because numpy has no bfloat16. Its dtype and shape are in the metadata.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from models.wire import Array, SavedRun

FORMAT = "1"


class DamagedState(ValueError):
    """A state file cannot be used, so its run has to start over."""


def write_state(saved: SavedRun, path: Path) -> None:
    """Raises `OSError` if the disk refuses it. The write is not atomic."""
    tensors = {name: array.data for name, array in saved.arrays.items()}
    layouts = {name: [array.dtype, array.shape] for name, array in saved.arrays.items()}
    run = json.dumps({"step": saved.step, "arrays": layouts, "values": saved.values})
    metadata = {"format": FORMAT, "run": run, "sha256": _checksum(run, tensors)}
    path.write_bytes(safetensors.numpy.save(tensors, metadata))


def read_state(data: bytes) -> SavedRun:
    try:
        tensors = safetensors.numpy.load(data)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedState("the state file is cut short, or its header is damaged") from error
    # safetensors gives the metadata of a file, but not that of bytes.
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata = header.get("__metadata__") or {}
    if (found := metadata.get("format", "none")) != FORMAT:
        raise DamagedState(f"the state file's format is {found[:20]}, and this version reads format {FORMAT}")
    if metadata.get("sha256") != _checksum(metadata.get("run", ""), tensors):
        raise DamagedState("the state file is damaged: its checksum does not match")
    run = json.loads(metadata["run"])
    arrays = {name: Array(tensors[name], kind, tuple(shape)) for name, (kind, shape) in run["arrays"].items()}
    return SavedRun(run["step"], arrays, run["values"])


def _checksum(run: str, tensors: Mapping[str, np.ndarray]) -> str:
    checksum = hashlib.sha256(run.encode())
    for name, data in sorted(tensors.items()):
        checksum.update(f"{name} {data.dtype} {data.shape}".encode())
        checksum.update(data.data)
    return checksum.hexdigest()
