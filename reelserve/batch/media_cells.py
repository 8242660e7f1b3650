"""Reads the cells that name pictures and videos. `--keyframe` is written as such a cell's entry is."""

import json
import re
from pathlib import Path
from typing import Any

from reelserve.files import BadInput
from reelserve.media_fields import LIST_FIELDS, with_media

_JSON = re.compile(r'\{\s*"|\[\s*["{]|\[\s*\]$')  # a file's name may start with a bracket too
_KEYFRAME = re.compile(r"\s*([0-9]{1,9})\s*(?::\s*([0-9]*[.,]?[0-9]+)\s*)?=\s*(\S.*)", re.DOTALL)


def read_media_cell(name: str, cell: Any, folder: Path) -> Any:
    """The field's value. In it a file is a Path from `folder`, a data URL, or {"id": ...}."""
    if isinstance(cell, str) and _JSON.match(cell):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise BadInput(f"{name} {cell[:60]!r} starts like JSON but is not valid JSON") from None
    if name in LIST_FIELDS and isinstance(cell, str):
        entries = filter(None, map(str.strip, re.split(r";(?!base64,)", cell)))
        cell = [read_keyframe(entry, name) if name == "keyframes" else entry for entry in entries]
    return with_media({name: cell}, lambda _, file: _located(name, file, folder))[name]


def read_keyframe(text: str, what: str) -> dict[str, Any]:
    if not (match := _KEYFRAME.fullmatch(text)):
        raise BadInput(
            f"{what} must be FRAME=FILE or FRAME:STRENGTH=FILE, such as 8:0.5=a.png; not {text[:60]!r}"
        )
    strength = {"strength": float(match[2].replace(",", "."))} if match[2] else {}
    return {"image": match[3], "frame": int(match[1]), **strength}


def _located(name: str, file: Any, folder: Path) -> Any:
    if isinstance(file, dict):
        return file
    if isinstance(file, bool | list) or file is None:
        raise BadInput(f'{name} must be text that names a file, or {{"id": ...}}; not {str(file)[:60]}')
    if (text := str(file)).startswith("data:"):
        return text
    if re.match("https?://", text, re.IGNORECASE):
        raise BadInput(f"{name} is a URL, which is not fetched; download the file, and give its path")
    return folder / text.strip('"').replace("\\", "/")  # Windows' "Copy as path" adds the quotes
