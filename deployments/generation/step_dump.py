"""Keeps each step's latents on disk, and joins them into one safetensors file.

The safetensors library can only save tensors that are all in memory, and a dump may have 2 GiB.
"""

import json
import shutil
from pathlib import Path

import numpy as np

_DTYPES = {"float16": "F16", "float32": "F32", "float64": "F64"}
_HEADER_ALIGNMENT = 8


class StepDump:
    """Every method blocks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._layouts: dict[str, tuple[str, tuple[int, ...]]] = {}

    def add(self, index: int, latents: np.ndarray) -> None:
        """Replaces the latents that this step had before, if any."""
        name = f"step_{index:03d}"
        (self._folder / name).write_bytes(np.ascontiguousarray(latents).data)
        self._layouts[name] = _DTYPES[latents.dtype.name], latents.shape

    def save(self, path: Path) -> None:
        """Uses up the steps' own files, so that the disk never holds the dump twice."""
        entries, end = {}, 0
        for name, (dtype, shape) in sorted(self._layouts.items()):
            start, end = end, end + (self._folder / name).stat().st_size
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % _HEADER_ALIGNMENT)
        with path.open("wb") as dump:
            dump.write(len(header).to_bytes(8, "little") + header)
            for name in entries:
                with (self._folder / name).open("rb") as step:
                    shutil.copyfileobj(step, dump)
                (self._folder / name).unlink()
