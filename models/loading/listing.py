"""Lists the files of a checkpoint's folder, on disk or on the hub, without downloading any."""

import functools
import posixpath
from pathlib import Path

import huggingface_hub as hub

from models.loading.checkpoint import INDEX, Checkpoint

_HUB_TIMEOUT_S = 5


def list_folder(checkpoint: Checkpoint, folder: str = "") -> list[str]:
    """The names of its files and subfolders. Without the hub, those that are cached."""
    if (files := _hub_files(checkpoint)) is not None:
        prefix = posixpath.join(checkpoint.path(folder), "")
        return sorted({name.removeprefix(prefix).split("/")[0] for name in files if name.startswith(prefix)})
    root = Path(checkpoint.source, checkpoint.subfolder) if checkpoint.local else _cached_root(checkpoint)
    return sorted(path.name for path in (root / folder).glob("[!.]*") if path.exists()) if root else []


def is_complete(checkpoint: Checkpoint) -> bool:
    """False if `list_folder` knows only the cache, which may lack files that the repository has."""
    return checkpoint.local or _hub_files(checkpoint) is not None


def _cached_root(checkpoint: Checkpoint) -> Path | None:
    try:
        index = hub.try_to_load_from_cache(
            checkpoint.source, checkpoint.path(INDEX), revision=checkpoint.revision
        )
    except ValueError:  # not a hub id
        return None
    return Path(index).parent if isinstance(index, str) else None


def _hub_files(checkpoint: Checkpoint) -> tuple[str, ...] | None:
    return None if checkpoint.local else _repository_files(checkpoint.source, checkpoint.revision)


@functools.lru_cache(maxsize=64)
def _repository_files(repo: str, revision: str | None) -> tuple[str, ...] | None:
    try:
        info = hub.HfApi().model_info(repo, revision=revision, timeout=_HUB_TIMEOUT_S)
    except Exception:  # absent, gated or offline: the hub client has a class for each
        return None
    return None if info.siblings is None else tuple(file.rfilename for file in info.siblings)
