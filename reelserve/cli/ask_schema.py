"""Reads the file of `reelserve ask --schema`."""

import json
from pathlib import Path
from typing import Any

from models.vlm.json_schema import check_schema
from reelserve.files import BadInput, read_bytes

MAX_FILE_BYTES = 2**20  # with its indentation; the schema itself has a lower limit
CUT_SHORT = (
    "the JSON was cut at the token limit; raise --max-tokens, or bound the schema with maxLength and maxItems"
)


def response_format(path: Path) -> dict[str, Any]:
    """The schema is checked here, so that a bad one fails once, before a service starts."""
    data = read_bytes(path, MAX_FILE_BYTES)
    try:
        schema = json.loads(data)  # given bytes, it reads UTF-8 and UTF-16, with or without a BOM
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise BadInput(f"{path} must hold a JSON object, the schema")
    try:
        check_schema(schema)
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
