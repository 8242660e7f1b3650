"""Turns a `source` into a checkpoint: a folder, a hub id, a pasted hub URL or an all-in-one file."""

import posixpath
from dataclasses import replace
from pathlib import Path, PurePosixPath

from models.errors import SetupError
from models.loading.all_in_one import open_all_in_one
from models.loading.checkpoint import INDEX, PINNED, Checkpoint
from models.loading.components.location import SUFFIXES
from models.loading.hub_url import parse_hub_url
from models.loading.other_layouts import original_layout_advice

_CACHE_PREFIX = "models--"  # the hub's cache has a folder models--OWNER--NAME for each repository


def open_source(source: str, revision: str | None, variant: str | None, configs: str | None) -> Checkpoint:
    home, file = _locate(source, revision)
    if file is not None:
        if variant is not None:
            raise SetupError(f"variant chooses among a folder's files, but {source} is one file; remove it")
        return open_all_in_one(home, file, configs)
    if configs is not None:
        raise SetupError(f"configs applies to an all-in-one file, but {source} has its own; remove it")
    return replace(home if home.local else _pinned(home), variant=variant)


def source_name(source: str) -> str:
    """The last part of `source` that names the model, without a file's suffix. "" for a path such as "."."""
    url = parse_hub_url(source)
    path = PurePosixPath(url.repo, url.path) if url else PurePosixPath(source)
    path = path.parent if path.name == INDEX or (url and path.name == "README.md") else path
    if Path(path, "snapshots").is_dir() and path.name.startswith(_CACHE_PREFIX):
        return path.name.rpartition("--")[2]
    is_file = bool(url.path) if url else Path(path).expanduser().is_file()
    return path.stem if is_file and path.suffix.lower() in SUFFIXES else path.name


def _locate(source: str, revision: str | None) -> tuple[Checkpoint, str | None]:
    """The folder or repository, and the name of the weight file in it if `source` is one."""
    if url := parse_hub_url(source):
        if url.revision and revision and url.revision != revision:
            raise SetupError(
                f"source names the revision {url.revision!r}, but revision is {revision!r}; remove one"
            )
        home = Checkpoint(url.repo, url.revision or revision)
        if url.path.lower().endswith(SUFFIXES):
            return home, url.path
        folder, name = posixpath.split(url.path)
        return replace(home, subfolder=folder if name in (INDEX, "README.md") else url.path), None
    path = Path(source).expanduser()
    if not path.exists():
        if source.startswith(("/", ".", "~")) or source.lower().endswith(SUFFIXES):
            raise SetupError(f"source {source} is not a folder or a file; check the path")
        return Checkpoint(source, revision), None
    if (path / "snapshots").is_dir() and not (path / INDEX).exists():
        return Checkpoint(str(_snapshot(path, revision).resolve())), None
    if revision is not None:
        kind = "folder" if path.is_dir() else "file"
        raise SetupError(f"revision applies to hub ids, but {source} is a {kind}; remove it")
    if path.is_dir():
        return Checkpoint(str(path.resolve())), None
    if path.name != INDEX and path.suffix.lower() not in SUFFIXES:
        raise SetupError(f"source {source} is not a folder, a {INDEX}, or a .safetensors or .ckpt file")
    # Only the folder is resolved: in the hub's cache a file is a link to a blob, which has no such name.
    return Checkpoint(str(path.parent.resolve())), None if path.name == INDEX else path.name


def _snapshot(cache: Path, revision: str | None) -> Path:
    snapshots = {path.name: path for path in sorted((cache / "snapshots").iterdir()) if path.is_dir()}
    ref = cache / "refs" / (revision or "main")
    if (commit := ref.read_text().strip() if ref.is_file() else revision) in snapshots:
        return snapshots[commit]
    if revision is None and len(snapshots) == 1:
        return next(iter(snapshots.values()))
    raise SetupError(
        f"{cache} is a folder of the hub's cache that has no revision {revision or 'main'!r}; "
        f"valid revisions: {', '.join(snapshots) or 'none'}"
    )


def _pinned(checkpoint: Checkpoint) -> Checkpoint:
    if commit := PINNED.get(checkpoint.source.lower()):
        return replace(checkpoint, revision=commit if checkpoint.revision is None else checkpoint.revision)
    try:
        index = checkpoint.file(INDEX)
    except SetupError as error:  # offline, the name is all there is to go by
        if advice := original_layout_advice(checkpoint.source):
            raise SetupError(f"{error}. It is in its authors' own layout; {advice}") from error
        raise
    if index is None:
        return checkpoint
    return replace(checkpoint, revision=index.parents[checkpoint.path(INDEX).count("/")].name)
