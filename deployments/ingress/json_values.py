"""Counts the values of a JSON text without parsing it.

A parser needs about 100 bytes for each value, and holds the GIL until it is done.
"""

import itertools
from collections.abc import Iterator

from models.errors import Refused

MAX_VALUES = 100_000
_MAX_BYTES_OUTSIDE_STRINGS = 32 * MAX_VALUES  # very long numbers are slow to parse too
_CHUNK_BYTES = 2**18  # other threads run between chunks


def check_value_count(*texts: bytes) -> None:
    values = size = 0
    for outside in itertools.chain.from_iterable(map(_outside_strings, texts)):
        values, size = values + sum(map(outside.count, b",[{")), size + len(outside)
        if values > MAX_VALUES or size > _MAX_BYTES_OUTSIDE_STRINGS:
            limit = f"the body is over the limit of {MAX_VALUES:,} JSON values of ordinary length"
            raise Refused(f"{limit}; send fewer fields, or less metadata")


def _outside_strings(text: bytes) -> Iterator[bytes]:
    """The text in chunks, without white space, and with a single quote in place of each string."""
    in_string, backslash = False, b""
    for start in range(0, len(text), _CHUNK_BYTES):
        chunk = (backslash + text[start : start + _CHUNK_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        backslash = b"\\" if chunk.endswith(b"\\") else b""  # it escapes the next chunk's first byte
        pieces = chunk.split(b'"')
        yield b'"'.join(pieces[in_string::2]).translate(None, b" \t\r\n")
        in_string ^= len(pieces) % 2 == 0
