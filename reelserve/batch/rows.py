"""Turns a table's rows into requests, with the command's options as the defaults for empty cells."""

import functools
import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deployments.ingress.schemas.openai import MAX_N
from reelserve.batch.cells import SPREADSHEET_DIGITS, read_cell, read_size
from reelserve.batch.columns import similar_field
from reelserve.batch.media_cells import read_media_cell
from reelserve.batch.tables import Row, Table
from reelserve.client.bodies import MAX_UPLOAD_BYTES
from reelserve.files import FORMATS, BadInput, read_bytes
from reelserve.media_fields import MEDIA_FIELDS, MOVING_FIELDS, makes_clip, with_media

# A cell in the first set replaces the options in the second, which say the same thing in another way.
_SCHEDULE = {"steps", "num_inference_steps", "timesteps", "sigmas"}
_REPLACES = (
    (_SCHEDULE, _SCHEDULE),
    ({"num_frames", "seconds"}, {"num_frames", "seconds"}),
    ({"width", "height"}, {"size", "resolution"}),
    ({"resolution"}, {"size", "width", "height"}),
)
_ONLY_FOR_CLIPS = {"num_frames", "seconds", "fps", "audio", "crf"}
_TOTALS = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|totale|totaal):?", re.IGNORECASE)


@dataclass(frozen=True)
class RowRequest:
    row: Row
    prompt: str
    n: int
    ending: str | None  # None leaves it to the model
    fields: dict[str, Any]  # a file is its Path, so that only the rows being sent hold theirs in memory
    identity: dict[str, Any]  # what the output's name depends on: as `fields`, but a file is its hash


@dataclass
class Requests:
    valid: list[RowRequest] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)  # by row number
    warnings: list[str] = field(default_factory=list)


def requests_of(table: Table, defaults: Mapping[str, Any]) -> Requests:
    """`defaults` are request fields, with `n`, `output_format` and a Path for each file."""
    requests = Requests(warnings=table.warnings + _misspelt_columns(table))
    hashed = functools.cache(_file_hash)  # many rows may share a file
    for row in table.rows:
        try:
            fields = _with_defaults(_own_fields(table, row), defaults)
            identity = {name: value for name, value in fields.items() if name != "priority"}
            identity = with_media(
                identity, lambda name, file: hashed(name, file) if isinstance(file, Path) else file
            )
        except BadInput as error:
            requests.faults[row.number] = str(error)
            continue
        prompt, n, ending = fields.pop("prompt"), fields.pop("n"), fields.pop("output_format", None)
        del identity["prompt"]
        requests.valid.append(RowRequest(row, prompt, n, ending, fields, identity))
    if not table.is_json and (rounded := [r.row.number for r in requests.valid if _looks_rounded(r.fields)]):
        cause = f"a spreadsheet keeps {SPREADSHEET_DIGITS} digits unless the column is formatted as text"
        requests.warnings.append(f"{name_rows(rounded)}: the seed may have been rounded; {cause}")
    return requests


def name_rows(numbers: list[int]) -> str:
    """As in "row 2" or "rows 2, 5, 6", up to 50 of them."""
    more = f" and {len(numbers) - 50:,} more" if len(numbers) > 50 else ""
    return f"row{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers[:50]))}{more}"


def _own_fields(table: Table, row: Row) -> dict[str, Any]:
    """The fields of the cells that are not empty. The error lists every cell at fault."""
    if row.fault:
        raise BadInput(row.fault)
    fields: dict[str, Any] = {}
    faults = []
    for column, cell in row.cells.items():
        name, cell = table.columns[column], cell.strip() if isinstance(cell, str) else cell
        # As in the API, "" in JSON turns the model's own negative prompt off.
        if not name or cell is None or (cell == "" and not (table.is_json and name == "negative_prompt")):
            continue
        try:
            fields[name] = _checked(name, read_cell(name, cell), table.path.parent)
        except BadInput as error:
            fields[name] = None
            faults.append(str(error))
    if "prompt" not in fields:
        faults.append("the prompt is empty; fill it in, or delete the row")
    elif row is table.rows[-1] and not table.is_json and _TOTALS.fullmatch(fields["prompt"] or ""):
        faults = [
            f"{fields['prompt']!r} looks like a row of totals; delete it, or move it up if it is a prompt"
        ]
    for name, length in (fields.pop("size", None) or {}).items():
        if fields.setdefault(name, length) not in (length, None):
            faults.append(f"{name} is {fields[name]} but size says {length}; empty one of the cells")
    if faults:
        raise BadInput(". Also, ".join(faults))
    return fields


def _checked(name: str, value: Any, folder: Path) -> Any:
    """Reads the fields that the command needs itself. The service checks the others."""
    if name == "size":
        return {} if value.lower() == "auto" else read_size(value, "size")
    if name == "n" and not (type(value) is int and 1 <= value <= MAX_N):
        raise BadInput(f"n must be a whole number from 1 to {MAX_N}, not {str(value)[:60]}")
    if name == "output_format":
        if (ending := value.lower().lstrip(".")) not in FORMATS:
            raise BadInput(f"format must be one of {', '.join(FORMATS)}; not {value[:60]!r}")
        return ending
    return read_media_cell(name, value, folder) if name in MEDIA_FIELDS else value


def _with_defaults(own: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    replaced = {name for cells, options in _REPLACES if cells & own.keys() for name in options}
    # So that one table can hold both clips and images. --frames does not make a row's webp an animation.
    moving = {name: defaults.get(name) for name in MOVING_FIELDS}
    if not makes_clip(own.get("output_format", "mp4"), moving | dict(own)):
        replaced |= _ONLY_FOR_CLIPS
    return {name: value for name, value in defaults.items() if name not in replaced} | dict(own)


def _file_hash(name: str, path: Path) -> str:
    try:
        if not path.is_file():
            raise BadInput(f"{name}: there is no file {path}; give its path from the table's folder")
        return hashlib.sha256(read_bytes(path, MAX_UPLOAD_BYTES)).hexdigest()
    except OSError as error:
        raise BadInput(f"{name}: {str(path)[:300]}: {error.strerror}") from None


def _looks_rounded(fields: Mapping[str, Any]) -> bool:
    lost_digits = (str(fields.get(name, ""))[SPREADSHEET_DIGITS:] for name in ("seed", "noise_seed"))
    return any(set(digits) == {"0"} for digits in lost_digits)


def _misspelt_columns(table: Table) -> list[str]:
    similar = {column: similar_field(column) for column, name in table.columns.items() if not name}
    return [
        f"the column {column[:60]!r} is not a request field, so it has no effect; did you mean {name}?"
        for column, name in similar.items()
        if name
    ]


def by_message(messages: Mapping[int, str]) -> list[str]:
    """One line for each different message, after the rows that it is about."""
    rows = defaultdict[str, list[int]](list)
    for number, message in sorted(messages.items()):
        rows[message].append(number)
    return [f"{name_rows(numbers)}: {message}" for message, numbers in rows.items()]
