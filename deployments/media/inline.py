"""Decodes files that are sent inside a JSON string, as base64 or as a data URL."""

import base64
import contextlib
import re
from urllib.parse import unquote_to_bytes

from models.errors import Refused

# Drops the line breaks that `base64` tools add, and reads the URL-safe alphabet as the standard one.
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/"), b" \t\r\n"
_CHUNK_BYTES = 2**16  # a multiple of 4, the size of a base64 group


def decode_inline(text: str) -> bytes:
    """Decode a data URL or bare base64. The declared media type is ignored, because it is often wrong."""
    text = text.strip()
    if text[:5].lower() == "data:":
        # A browser's MediaRecorder puts a comma inside the type: video/webm;codecs=vp8,opus;base64,...
        marker = re.search(";base64,", text[:256], re.IGNORECASE)
        start = marker.end() if marker else text.find(",") + 1
        if not start:
            raise Refused("the data URL has no comma; send data:TYPE;base64,DATA")
        data = percent_decode(text[start:].encode(errors="replace"))
        if marker:
            data = _from_base64(data)
    else:
        data = _from_base64(text.encode(errors="replace"))
    if not data:
        raise Refused("the file is empty; send its bytes as base64 or as a data URL")
    return data


def percent_decode(encoded: bytes) -> bytes:
    """In chunks, because `unquote_to_bytes` takes about 100 bytes of memory for each escape."""
    if b"%" not in encoded:
        return encoded
    pieces, start = [], 0
    while start < len(encoded):
        end = start + _CHUNK_BYTES
        if (cut_escape := encoded.find(b"%", end - 2, end)) >= 0:
            end = cut_escape
        pieces.append(unquote_to_bytes(encoded[start:end]))
        start = end
    return b"".join(pieces)


def _from_base64(encoded: bytes) -> bytes:
    """In chunks, because decoding holds the GIL."""
    encoded = encoded.translate(*_TO_STANDARD_BASE64).rstrip(b"=")
    chunks = (encoded[start : start + _CHUNK_BYTES] for start in range(0, len(encoded), _CHUNK_BYTES))
    if b"=" not in encoded:  # it would pass for padding at the end of a chunk
        with contextlib.suppress(ValueError):
            return b"".join(
                base64.b64decode(chunk + b"=" * (-len(chunk) % 4), validate=True) for chunk in chunks
            )
    raise Refused("the file is not valid base64; send its bytes as base64 or as a data URL")
