"""Reads a CSV, TSV or JSONL file into numbered rows of named cells. `cells.py` reads the cells' values."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reelserve.batch.columns import field_of, similar_field
from reelserve.files import MAX_TEXT_BYTES, BadInput, read_bytes

MAX_ROWS = 100_000
MAX_COLUMNS = 256
MAX_CELL_CHARACTERS = 100_000
MAX_LINE_CHARACTERS = 1_000_000
MAX_LINES = 2_000_000  # an export may pad a sheet with empty rows, of which Excel has 1,048,576
HEADER_WITHIN_ROWS = 50

_NO_DELIMITER = "\0"  # for a table of one column, in which a comma is part of the prompt
_QUOTE_CURE = 'put the whole cell in double quotes, and write each quote inside it twice ("")'


@dataclass(frozen=True)
class Row:
    number: int  # as a spreadsheet shows it; in JSONL, the line
    cells: dict[str, Any]  # by column name, as written
    fault: str | None = None  # why its cells could not be read


@dataclass
class Table:
    path: Path
    is_json: bool
    columns: dict[str, str | None] = field(default_factory=dict)  # each one's request field, if it is one
    rows: list[Row] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add(self, row: Row) -> None:
        self.columns |= {name: field_of(name) for name in row.cells if name not in self.columns}
        self.rows.append(row)
        if len(self.columns) > MAX_COLUMNS:
            raise BadInput(f"{self.path} is over the limit of {MAX_COLUMNS} columns")
        if len(self.rows) > MAX_ROWS:
            raise BadInput(f"{self.path} is over the limit of {MAX_ROWS:,} rows; split it")
        if any(isinstance(cell, str) and len(cell) > MAX_CELL_CHARACTERS for cell in row.cells.values()):
            raise _cell_too_long(self.path, row.number)


def read_table(path: Path) -> Table:
    """Raises `BadInput` if the file as a whole cannot be read. A fault in one row is kept with that row."""
    table = Table(path, is_json=path.suffix.lower() in (".jsonl", ".ndjson"))
    lines = _read_lines(path)
    if table.is_json and lines[0].lstrip().startswith("["):
        raise BadInput(
            f"{path} is a JSON array; write one object on each line, with no brackets or commas between"
        )
    for row in _json_rows(lines) if table.is_json else _delimited_rows(table, lines):
        table.add(row)
    if not table.rows:
        raise BadInput(f"{path} has no rows to run")
    return table


def _read_lines(path: Path) -> list[str]:
    cure = 'save it as UTF-8 (in Excel, choose "CSV UTF-8")'
    try:
        text = read_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text; {cure}") from None
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text; {cure}")
    lines = list(itertools.islice(io.StringIO(text, newline=None), MAX_LINES + 1))
    if len(lines) > MAX_LINES:
        raise BadInput(f"{path} is over the limit of {MAX_LINES:,} lines, counting empty ones")
    if max(map(len, lines), default=0) > MAX_LINE_CHARACTERS:
        raise BadInput(f"{path} has a line over the limit of {MAX_LINE_CHARACTERS:,} characters")
    if not text.strip():
        raise BadInput(f"{path} is empty")
    if lines[0].startswith("```"):  # pasted from a chat; the fences stay as empty rows, to keep the numbering
        return ["\n" if re.fullmatch(r"```\w*\s*", line) else line for line in lines]
    return lines


def _json_rows(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            cells = json.loads(line, object_pairs_hook=_json_object, parse_constant=_json_constant)
            if not isinstance(cells, dict):
                raise BadInput('each line must be one JSON object, such as {"prompt": "a cat"}')
            _refuse_duplicates(cells)
        except BadInput as error:
            yield Row(number, {}, str(error))
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too large or too deeply nested")
            yield Row(number, {}, f"this is not JSON ({cause}); write one whole object on each line")
        else:
            if any(cell not in (None, "") for cell in cells.values()):
                yield Row(number, cells)


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        _refuse_duplicates(name for name, _ in pairs)
    return members


def _json_constant(name: str) -> str | None:
    """Data frames write NaN for an empty cell. Infinity stays text, which no numeric field accepts."""
    return None if name == "NaN" else name


def _refuse_duplicates(names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if (meaning := field_of(name) or name) in seen:
            both = f"{seen[meaning][:60]!r} and {name[:60]!r}"
            raise BadInput(f"{both} are duplicates of one column; remove or rename one")
        seen[meaning] = name


def _delimited_rows(table: Table, lines: list[str]) -> Iterator[Row]:
    path, delimiters = table.path, _NO_DELIMITER + ",;\t"
    # Excel obeys this line and hides it, so it has no row number.
    if lines and (declared := re.fullmatch(r'"?sep=([,;\t|])"?[,;\t ]*\n', lines[0], re.IGNORECASE)):
        lines, delimiters = lines[1:], declared[1]
    delimiter, header_number = _find_header(path, lines, delimiters)
    records = _records(path, lines, delimiter)
    *above, (_, header) = itertools.islice(records, header_number)
    if any(any(cells) for _, cells in above):
        table.warnings.append(f"the header is row {header_number}; the text above it is not run")
    try:
        _refuse_duplicates(filter(None, header))
    except BadInput as error:
        raise BadInput(f"{path}, row {header_number}: {error}") from None

    rows_by_width: dict[int, int] = {}
    for number, cells in records:
        if not any(cells) or cells == header:  # files that were joined repeat their header
            continue
        rows_by_width.setdefault(len(cells), number)
        if any(cells[len(header) :]):
            cause = f"it has {len(cells)} cells but the header has {len(header)}"
            cure = f"put double quotes around a cell that holds {delimiter!r}, or name the extra column"
            yield Row(number, {}, f"{cause}; {cure}")
            continue
        named = enumerate(zip(header, cells, strict=False), 1)
        yield Row(number, {name or f"column {k}": cell for k, (name, cell) in named if name or cell})
    if len(rows_by_width) > 1 and (widest := max(rows_by_width)) > len(header):
        cause = f"row {rows_by_width[widest]} has more cells than the header, though the last are empty"
        table.warnings.append(f"{cause}; a cell that holds {delimiter!r} needs double quotes")


def _find_header(path: Path, lines: Sequence[str], delimiters: str) -> tuple[str, int]:
    """The delimiter and the header's row number.

    The header is the row with a `prompt` cell. If a title has one too, the row that names more columns wins.
    """
    candidates, near_misses = [], []
    for delimiter in delimiters:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with contextlib.suppress(csv.Error):  # with the right delimiter, `_records` reports it
            for number, cells in enumerate(itertools.islice(reader, HEADER_WITHIN_ROWS), 1):
                names = [cell for cell in cells if cell.strip()]
                fields = set(map(field_of, names)) - {None}
                if "prompt" in fields:
                    candidates.append(((len(fields), len(names), -number), delimiter, number))
                elif number <= 5:
                    near_misses += [name for name in names[:MAX_COLUMNS] if similar_field(name) == "prompt"]
    if candidates:
        return max(candidates, key=lambda candidate: candidate[0])[1:]
    cure = (
        f"rename the column {min(near_misses, key=len).strip()!r}"
        if near_misses
        else "add a header with commas, semicolons or tabs, or name the file .txt if each line is a prompt"
    )
    raise BadInput(f"{path} has no column named prompt in its first {HEADER_WITHIN_ROWS} rows; {cure}")


def _records(path: Path, lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's number and stripped cells. A row with a quoted line break counts once."""
    number = 0
    # Without `strict`, a quote that is never closed would silently swallow the rows after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for number, cells in enumerate(reader, 1):
            yield number, [cell.lstrip("\ufeff").strip() for cell in cells]
    except csv.Error as error:
        if "field limit" in str(error):
            raise _cell_too_long(path, number + 1) from None
        cause = "a cell starts with a double quote but does not end with one"
        raise BadInput(f"{path}, row {number + 1}: {cause}; {_QUOTE_CURE}") from None


def _cell_too_long(path: Path, number: int) -> BadInput:
    limit = f"the limit of {MAX_CELL_CHARACTERS:,} characters"
    return BadInput(f"{path}, row {number}: a cell is over {limit}; shorten it, or close its quotes")
