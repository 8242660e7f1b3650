"""The manifest, which ties each row of a table to its files, seeds and outcome.

Each outcome is appended to a journal before its file is saved. The manifest is rebuilt from the table, the
journal and the files, so a run that is killed at any point is complete again after the next one.
"""

import contextlib
import csv
import io
import itertools
import json
import re
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from reelserve.batch.cells import SPREADSHEET_DIGITS
from reelserve.batch.tables import Row, Table
from reelserve.client import Report
from reelserve.files import write_whole

CSV_NAME, JSONL_NAME, JOURNAL_NAME = "manifest.csv", "manifest.jsonl", ".journal.jsonl"
_OWN_COLUMNS = ("row", "status", "file", "seed", "error", "warnings")
# Where a formula could start: at a cell's start, or where a spreadsheet that expects semicolons or tabs
# would start a new cell.
_FORMULA_START = re.compile(r"""(^|[;\t\r\n])(?=[^\S\t\r\n]*+"*+[=+\-@\uff1d\uff0b\uff0d\uff20])""")


class Manifest:
    def __init__(self, folder: Path, table: Table, files: Sequence[tuple[Row, Path]]) -> None:
        self.path = folder / CSV_NAME
        self._folder, self._table, self._files = folder, table, files
        self._outcomes = _read_journal(folder / JOURNAL_NAME)  # by file name
        self._next_write, self._lock = 0.0, threading.RLock()
        self._timer: threading.Timer | None = None  # for a write that was put off

    def begin(self) -> Path | None:
        """Writes the manifest. A different one that was there is renamed first, and its new path returned."""
        contents, kept = self._contents(), None
        existing = [path for path in contents if path.exists()]
        if any(path.read_bytes() != contents[path] for path in existing):
            stems = (f"earlier-manifest-{k}" for k in itertools.count(1))
            stem = next(s for s in stems if not any(path.with_stem(s).exists() for path in contents))
            kept, *_ = [path.rename(path.with_stem(stem)) for path in existing]
        self.write()
        return kept

    def record(self, path: Path, report: Report) -> None:
        self._append(path, {"effective": report.effective, "warnings": report.warnings})

    def record_failure(self, path: Path, message: str) -> None:
        self._append(path, {"error": message})

    def refresh(self) -> None:
        """Writes the manifest soon. A large one waits, so that writing takes a twentieth of the time."""
        with self._lock:
            if (delay := self._next_write - time.monotonic()) <= 0:
                self.write()
            elif self._timer is None:
                self._timer = threading.Timer(delay, self.write)
                self._timer.daemon = True
                self._timer.start()

    def write(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer, began = None, time.monotonic()
            for path, data in self._contents().items():
                write_whole(path, data)
            self._next_write = began + 20 * (time.monotonic() - began)

    def _append(self, path: Path, outcome: dict[str, Any]) -> None:
        with (self._folder / JOURNAL_NAME).open("a") as journal:
            # The line break comes first, to end a line that a full disk may have cut short.
            journal.write("\n" + json.dumps({"file": path.name, **outcome}))
        self._outcomes[path.name] = outcome

    def _contents(self) -> dict[Path, bytes]:
        entries = list(self._entries())
        lines = "".join(json.dumps(entry) + "\n" for entry in entries)
        return {self.path: self._csv(entries), self._folder / JSONL_NAME: lines.encode()}

    def _entries(self) -> Iterator[dict[str, Any]]:
        for row, path in self._files:
            outcome, done = self._outcomes.get(path.name, {}), path.exists()
            error, effective = (None, outcome.get("effective")) if done else (outcome.get("error"), None)
            yield {
                "row": row.number,
                "status": "done" if done else "failed" if error else "pending",
                "file": path.name if done else None,
                "seed": effective and effective["seed"],
                "error": error,
                "warnings": outcome.get("warnings", []) if done else [],
                "cells": row.cells,
                "effective": effective,
            }

    def _csv(self, entries: Sequence[dict[str, Any]]) -> bytes:
        # The table's seed column is left out, because the manifest's own has the seed that ran.
        columns = [column for column, name in self._table.columns.items() if name != "seed"]
        headings = list(_OWN_COLUMNS)
        for heading in columns:
            while heading.casefold() in _OWN_COLUMNS or heading in headings:
                heading = f"input_{heading}"
            headings.append(heading)
        writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL)
        writer.writerow(map(as_inert_text, headings))
        for entry in entries:
            own = entry | {"warnings": "; ".join(entry["warnings"])}
            values = [*(own[name] for name in _OWN_COLUMNS), *map(entry["cells"].get, columns)]
            writer.writerow(map(as_inert_text, values))
        return text.getvalue().encode("utf-8-sig", "backslashreplace")  # Excel needs the BOM to read UTF-8


def as_inert_text(value: Any) -> str:
    """Adds an apostrophe wherever a spreadsheet would run a formula or round a number."""
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if text.isdecimal() and len(text) > SPREADSHEET_DIGITS:
        return f"'{text}"
    return _FORMULA_START.sub(r"\1'", text)


def _read_journal(path: Path) -> dict[str, dict[str, Any]]:
    outcomes = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # an empty line, or one that was cut short
            outcome = json.loads(line)
            outcomes[outcome["file"]] = outcome
    return outcomes
