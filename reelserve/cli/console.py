"""The commands' output. Results go to standard output, and everything else to standard error."""

import enum
import json
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]

# Prompts, names and a server's messages stay text: no markup, and `plain` drops escape codes.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


class Exit(enum.IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    NO_SERVICE = 3
    INVALID_RUN = 4


class Failure(Exception):
    def __init__(self, message: str, code: Exit) -> None:
        super().__init__(message)
        self.code = code


def plain(text: object) -> str:
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", str(text))


def say(text: str, style: str | None = None) -> None:
    err.print(plain(text), style=style, soft_wrap=True)


def show(text: str, style: str | None = None) -> None:
    out.print(plain(text), style=style, soft_wrap=True)


def show_json(value: Any) -> None:
    print(json.dumps(value), flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A heading that starts with ">" is that of a column of figures."""
    columns = [
        Column(name.lstrip(">"), justify="right" if name.startswith(">") else "left", overflow="fold")
        for name in headings
    ]
    made = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        made.add_row(*map(plain, row))
    return made


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    out.print(table(headings, rows))
    out.print()


def progress() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    hidden = not err.is_terminal
    return Progress(
        *columns, TimeElapsedColumn(), console=err, transient=True, disable=hidden, redirect_stdout=False
    )


def bar(share: float, width: int = 24) -> str:
    return ("█" if out.encoding.startswith("utf") else "#") * round(width * min(1, max(0, share)))
