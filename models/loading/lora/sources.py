"""Finds the file of a LoRA that the config names: on this machine, or on the hub."""

import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub.errors import EntryNotFoundError

from models.errors import BadLora
from models.loading.checkpoint import Checkpoint
from models.loading.hub_url import parse_hub_url
from models.loading.lora.header import opened
from models.loading.options import Lora
from models.spec.lora_file import LoraFile

PEFT_CONFIG, PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
USUAL_NAMES = ("pytorch_lora_weights.safetensors", PEFT_WEIGHTS)
MAX_CONFIG_BYTES = 2**20
_TRAINING_STATE = ("scheduler", "optimizer", "checkpoint")


def fetch(name: str, lora: Lora) -> LoraFile:
    """Downloads the file if it is on the hub."""
    place, inside = location(lora)
    if place.local:
        path = Path(place.source, inside if _is_file(place, inside) else choose(inside, _list(place, inside)))
        config: Path | None = path.with_name(PEFT_CONFIG)
    else:
        path, config = _download(place, inside)
    return LoraFile(name, name, str(path), lora.expert, read_peft_config(config) if config else None)


def location(lora: Lora) -> tuple[Checkpoint, str]:
    """The folder or repository, and the path inside it of the file or of its folder."""
    source = Path(lora.source)
    if source.is_file():
        return Checkpoint(str(source.parent.absolute())), source.name
    if source.is_dir():
        return Checkpoint(str(source.absolute())), lora.weight_name or ""
    if url := parse_hub_url(lora.source):
        inside = "/".join(filter(None, (url.path, lora.weight_name)))
        return Checkpoint(url.repo, url.revision), inside
    if lora.source.startswith(("/", ".", "~")) or lora.source.endswith(".safetensors"):
        raise BadLora("there is no such file or folder")
    return Checkpoint(lora.source), lora.weight_name or ""


def likely_names(place: Checkpoint, inside: str) -> list[str]:
    """The files that `fetch` may choose, found without asking the hub."""
    if _is_file(place, inside):
        return [inside]
    if place.local:
        return [choose(inside, _list(place, inside))]
    return [str(PurePosixPath(inside, name)) for name in USUAL_NAMES]


def choose(folder: str, names: Sequence[str]) -> str:
    """The LoRA among the files of a folder, when no `weight_name` says which."""
    for suffix in (".safetensors", ".bin"):
        found = sorted(n for n in names if n.endswith(suffix) and not any(w in n for w in _TRAINING_STATE))
        stems = [Path(usual).with_suffix(suffix).name for usual in USUAL_NAMES]
        if found := [name for name in stems if name in found][:1] or found:
            if len(found) > 1:
                logging.getLogger(__name__).warning("Using %s of %s; set weight_name", found[0], found)
            return str(PurePosixPath(folder, found[0]))
    raise BadLora("it has no .safetensors file; set weight_name")


def read_peft_config(path: Path) -> str | None:
    if not path.is_file():
        return None
    with opened(str(path)) as stream:
        content = stream.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise BadLora(f"its {path.name} is over {MAX_CONFIG_BYTES:,} bytes")
    return content.decode("utf-8-sig", errors="replace")


def _is_file(place: Checkpoint, inside: str) -> bool:
    if place.local:
        return not Path(place.source, inside).is_dir()
    return inside.endswith((".safetensors", ".bin", ".pt", ".pth", ".ckpt"))


def _list(place: Checkpoint, folder: str) -> list[str]:
    return [path.name for path in Path(place.source, folder).iterdir()]


def _download(place: Checkpoint, inside: str) -> tuple[Path, Path | None]:
    if not _is_file(place, inside):
        inside = choose(inside, _list_on_hub(place, inside))
    if (path := place.file(inside)) is None:
        raise BadLora(f"{place.source} has no {inside}")
    config = str(PurePosixPath(inside).with_name(PEFT_CONFIG))
    try:
        return path, Path(hub.hf_hub_download(place.source, config, revision=place.revision))
    except EntryNotFoundError:  # the repository has none, or the hub is offline and none is cached
        return path, None


def _list_on_hub(place: Checkpoint, folder: str) -> list[str]:
    try:
        paths = map(PurePosixPath, hub.list_repo_files(place.source, revision=place.revision))
    except Exception:  # absent, gated or offline; the download will say which, unless the file is cached
        for name in USUAL_NAMES:
            path = str(PurePosixPath(folder, name))
            if isinstance(hub.try_to_load_from_cache(place.source, path, revision=place.revision), str):
                return [name]
        return [USUAL_NAMES[0]]
    return [path.name for path in paths if path.parent == PurePosixPath(folder)]
