"""`reelserve generate --prompts TABLE`: checks every row, then runs those that are not done yet."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from reelserve.batch.concurrently import InFlight
from reelserve.batch.manifest import CSV_NAME, JSONL_NAME, Manifest
from reelserve.batch.rows import RowRequest, by_message, name_rows, requests_of
from reelserve.batch.tables import Table, read_table
from reelserve.cli import targets
from reelserve.cli.console import Exit, Failure, err, say
from reelserve.cli.making import Maker, Request, default_ending
from reelserve.cli.targets import Target
from reelserve.client import Client, ServiceError
from reelserve.files import BadInput

MAX_CHECKS_AT_ONCE = 4


def generate_table(
    path: Path,
    folder: Path,
    defaults: Mapping[str, Any],
    connect: Callable[[], AbstractContextManager[Client]],
    as_json: bool,
) -> None:
    if path.resolve() in ((folder / name).resolve() for name in (CSV_NAME, JSONL_NAME)):
        raise BadInput(f"this run's manifest would replace {path}; choose another folder with -o")
    table = read_table(path)
    rows = requests_of(table, defaults)
    if carried := [repr(column[:60]) for column, name in table.columns.items() if not name]:
        say(f"Not request fields, so only copied to the manifest: {', '.join(carried)}.")
    for warning in rows.warnings:
        say(f"warning: {warning}", "yellow")
    _show_faults(rows.faults)  # now, since starting a private service may take minutes

    named = _with_targets(rows.valid, folder)
    missing = [(row, target) for row, target in named if not target.done]
    if len(missing) < len(named):
        say(f"{len(named) - len(missing)} of {len(table.rows)} rows are already done.")
    if not missing:
        _stop_at_faults(table, rows.faults)
        say(f"Manifest: {_begin_manifest(table, folder, named, {}).path}")
        return

    with connect() as client:
        models, requests = client.models(), {}
        for row, target in missing:
            ending = target.ending or default_ending(models, row.fields.get("model"))
            requests[row.row.number] = Request(target, row.fields, ending, f"row {row.row.number}")
        with err.status(f"Checking {len(requests):,} rows"):
            _show_faults(refusals := _refusals(client, requests))
        _stop_at_faults(table, rows.faults | refusals)
        manifest = _begin_manifest(table, folder, named, requests)
        try:
            Maker(client, as_json, batch=True, manifest=manifest).make(list(requests.values()))
        finally:
            manifest.write()
            say(f"Manifest: {manifest.path}")


def _with_targets(rows: Sequence[RowRequest], folder: Path) -> list[tuple[RowRequest, Target]]:
    """A name depends on the row's request, not on its number or its notes, so the table may be edited."""
    same_settings = defaultdict[str, list[RowRequest]](list)
    for row in rows:
        same_settings[ascii(sorted(row.identity.items()))].append(row)
    named: list[tuple[RowRequest, Target]] = []
    for group in same_settings.values():
        first, prompts = group[0], [row.prompt for row in group]
        found = targets.in_folder(prompts, folder, first.ending, first.n, first.identity)
        named += zip(group, found, strict=True)
    return sorted(named, key=lambda pair: pair[0].row.number)


def _refusals(client: Client, requests: Mapping[int, Request]) -> dict[int, str]:
    """The service's reason for each row that it would refuse."""

    def check(number: int) -> None:
        request = requests[number]
        client.validate(request.target.prompt, request.target.n, request.format, **request.fields)

    refusals = {}
    for number, future in InFlight(check, requests, MAX_CHECKS_AT_ONCE):
        try:
            future.result()
        except BadInput as error:  # its files together are too large to send
            refusals[number] = str(error)
        except ServiceError as error:
            if error.status == 405 or (error.status == 404 and str(error) == "Not Found"):
                raise Failure("this service is too old to check a table; upgrade it", Exit.FAILED) from None
            if error.status not in (400, 404, 413):
                raise
            refusals[number] = str(error)
    return refusals


def _show_faults(faults: Mapping[int, str]) -> None:
    for line in by_message(faults):
        say(line, "red")


def _stop_at_faults(table: Table, faults: Mapping[int, str]) -> None:
    if faults:
        lines = by_message(faults)
        which = lines[0] if len(lines) == 1 else f"{name_rows(sorted(faults))}; see the causes above"
        raise BadInput(f"{table.path}: no row was run, because of {which}")


def _begin_manifest(
    table: Table, folder: Path, named: Sequence[tuple[RowRequest, Target]], requests: Mapping[int, Request]
) -> Manifest:
    files = []
    for row, target in named:
        if request := requests.get(row.row.number):
            paths = request.paths
        else:
            paths = next(each for each in map(target.paths, target.endings) if all(map(Path.exists, each)))
        files += [(row.row, path) for path in paths]
    manifest = Manifest(folder, table, files)
    if kept := manifest.begin():
        say(f"The folder's manifest was edited or is of other rows, so it is kept as {kept}.")
    return manifest
