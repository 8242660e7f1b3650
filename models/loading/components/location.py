"""Finds the weight files that a `components` value stands for: a file, a folder or a hub URL."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub as hub

from models.errors import SetupError
from models.loading.checkpoint import Checkpoint
from models.loading.hub_url import parse_hub_url

PICKLES = (".pt", ".pth", ".ckpt", ".bin")
SUFFIXES = (".safetensors", ".sft", ".gguf", *PICKLES)
_SHARD_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5})")
_USUAL_NAME = re.compile(r"(model|diffusion_pytorch_model|pytorch_model)(\W|$)")


@dataclass(frozen=True)
class WeightFiles:
    """One file, or the shards of one."""

    home: Checkpoint  # the folder or hub repository that has them
    names: tuple[str, ...]

    def __str__(self) -> str:
        name = self.names[0] if len(self.names) == 1 else PurePosixPath(self.names[0]).parent
        return str(PurePosixPath(self.home.source, name))

    def on_disk(self, name: str) -> Path | None:
        """None for a hub file that has not been downloaded."""
        if self.home.local:
            return Path(self.home.source, name)
        path = hub.try_to_load_from_cache(self.home.source, name, revision=self.home.revision)
        return Path(path) if isinstance(path, str) else None

    def download(self) -> None:
        for name in self.names:
            if self.home.file(name) is None:
                raise SetupError(f"{self.home.source} has no file {name}")


def locate(component: str, where: str) -> WeightFiles:
    if url := parse_hub_url(where):
        home, path = Checkpoint(url.repo, url.revision), url.path
        if path.lower().endswith(SUFFIXES):
            return WeightFiles(home, (path,))
        return in_folder(home, path, component)
    local = Path(where).expanduser().absolute()
    if local.is_dir():
        return in_folder(Checkpoint(str(local)), "", component)
    if not local.is_file():
        raise SetupError(f"{where} does not exist; give a file, a folder or a https://huggingface.co/ URL")
    if not local.name.lower().endswith(SUFFIXES):
        raise SetupError(f"{where} is not a weight file; valid: {', '.join(SUFFIXES)}")
    return WeightFiles(Checkpoint(str(local.parent)), (local.name,))


def in_folder(home: Checkpoint, folder: str, component: str) -> WeightFiles:
    """The weights in `folder`, or in its subfolder for the component if it holds a whole pipeline."""
    base = PurePosixPath(folder)
    files = [PurePosixPath(name) for name in _listing(home, base, component)]
    files = [file for file in files if file.name.lower().endswith(SUFFIXES)]
    own = [file for file in files if file.parent == base / component]
    sets: dict[str, list[str]] = {}
    for file in sorted(own or [file for file in files if file.parent == base]):
        sets.setdefault(_SHARD_NUMBER.sub("", file.name), []).append(str(file))
    if usual := [name for name in sets if _USUAL_NAME.match(name) and not name.endswith(".gguf")]:
        # These are copies of one model. Take safetensors before pickles, and the plain one before variants.
        sets = {"": sets[min(usual, key=lambda name: (name.endswith(PICKLES), name.count("."), len(name)))]}
    place = PurePosixPath(home.source, folder)
    if not sets:
        raise SetupError(f"{place} has no weight files ({', '.join(SUFFIXES)})")
    if len(sets) > 1:
        raise SetupError(f"{place} has several weight files; name one of {', '.join(list(sets)[:20])}")
    return WeightFiles(home, tuple(*sets.values()))


def _listing(home: Checkpoint, base: PurePosixPath, component: str) -> list[str]:
    root = Path(home.source)
    if not home.local:
        try:
            return hub.list_repo_files(home.source, revision=home.revision)
        except Exception as error:  # absent, gated or offline: the hub client has a class for each
            root = _cached_snapshot(home, error)
    folders = [folder for folder in (root / base, root / base / component) if folder.is_dir()]
    return [str(path.relative_to(root)) for folder in folders for path in folder.glob("[!.]*")]


def _cached_snapshot(home: Checkpoint, cause: Exception) -> Path:
    try:
        # With a pattern that matches nothing, a partly downloaded repository counts too.
        return Path(
            hub.snapshot_download(
                home.source, revision=home.revision, local_files_only=True, allow_patterns=[]
            )
        )
    except Exception:
        raise SetupError(
            f"cannot list the files of {home.source}; check the URL, the network and HF_TOKEN: {cause}"
        ) from cause
