"""Opens a LoRA's safetensors file and checks its header.

The safetensors library maps a file into memory, so overwriting the file would change a loaded LoRA, or kill
the process with SIGBUS. We read it as a stream instead, and hash the very bytes that we use.
"""

import contextlib
import json
import math
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedReader
from typing import NamedTuple

from models.errors import BadLora
from models.loading.lora.keys import Key, parse_keys

MAX_HEADER_BYTES = 2**24
MAX_NAME_CHARACTERS = 500
# safetensors' name for a dtype: torch's name, and its size in bytes.
DTYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "I64": ("int64", 8),  # some trainers store alpha as an integer
    "I32": ("int32", 4),
}


class Entry(NamedTuple):
    name: str
    dtype: str  # torch's name
    shape: tuple[int, ...]
    size: int  # bytes


@dataclass(frozen=True)
class Header:
    raw: bytes  # all that precedes the tensors
    entries: list[Entry]  # in the order of their bytes, which have no gaps between them
    keys: dict[str, Key]
    metadata: dict[str, str]

    def values(self, *, text_only: bool = False) -> int:
        return sum(math.prod(e.shape) for e in self.entries if not text_only or self.keys[e.name].is_text)


@contextlib.contextmanager
def opened(path: str) -> Iterator[BufferedReader]:
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as stream:
            if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
                raise BadLora("it is not a regular file")
            yield stream
    except OSError as error:
        raise BadLora(f"it cannot be read: {error.strerror}") from None


def read_header(stream: BufferedReader) -> Header:
    """Leaves `stream` at the first tensor."""
    size, prefix = os.fstat(stream.fileno()).st_size, stream.read(8)
    length = int.from_bytes(prefix, "little")
    try:
        if length > MAX_HEADER_BYTES:
            raise ValueError
        text = stream.read(length)
        table = json.loads(text)
        metadata = {key: str(value) for key, value in (table.pop("__metadata__", None) or {}).items()}
        entries = _entries(table)
    except BadLora:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise BadLora("it is not a safetensors file, or is still being copied") from None
    if (whole := 8 + length + sum(entry.size for entry in entries)) != size:
        cause = "it is still being copied, or was cut short" if size < whole else "it is damaged"
        raise BadLora(f"it has {size:,} bytes where its header says {whole:,}: {cause}")
    return Header(prefix + text, entries, parse_keys(table), metadata)


def _entries(table: dict[str, dict]) -> list[Entry]:
    entries, end = [], 0
    for name, info in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
        if info["dtype"] not in DTYPES:
            raise BadLora(f"{name[:200]} is stored as {info['dtype'][:20]}; a LoRA's tensors must be floats")
        (dtype, itemsize), shape = DTYPES[info["dtype"]], tuple(info["shape"])
        if len(name) > MAX_NAME_CHARACTERS or len(shape) > 8 or any(type(side) is not int for side in shape):
            raise ValueError
        if any(side < 1 for side in shape):
            raise BadLora(f"{name[:200]} is empty")
        size = math.prod(shape) * itemsize
        if info["data_offsets"] != [end, end + size]:
            raise ValueError
        entries.append(Entry(name, dtype, shape, size))
        end += size
    return entries
