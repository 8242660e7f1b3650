"""`lora_dir`: lists the LoRAs that are in a folder now, and pins a request's to their present bytes."""

import functools
import hashlib
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from models.errors import BadLora, Refused
from models.loading.lora.header import Header, opened, read_header
from models.loading.lora.sources import PEFT_CONFIG, PEFT_WEIGHTS, read_peft_config
from models.loading.options import LoraDir
from models.loading.weight_sizes import FLOAT_BYTES
from models.spec.lora_file import LoraFile

EXPERT_FOLDERS = ("high", "low", "both")
SUFFIX = ".safetensors"
_LOW_NOISE = re.compile(r"low[\W_]?noise", re.IGNORECASE)
# File times are coarse, so a file that changed this recently could change again and keep them.
_SETTLED_S = 2


class Listed(NamedTuple):
    label: str
    path: Path
    expert: str


def list_loras(folder: LoraDir) -> dict[str, list[Listed]]:
    """Each LoRA's files. A request's names are only ever looked up here, never joined to a path."""
    root, found = Path(folder.path), dict[str, list[Listed]]()
    for name, path in _files_in(root).items():
        low = folder.two_experts and _LOW_NOISE.search(name)
        found[name] = [Listed(name, path, "low" if low else "high")]
    for expert in EXPERT_FOLDERS:
        for name, path in _files_in(root / expert).items():
            found.setdefault(name, []).append(Listed(f"{expert}/{name}", path, expert))
    return dict(sorted(found.items()))


def pin(folder: LoraDir, names: Iterable[str], dtype: str) -> tuple[LoraFile, ...]:
    """Checks and hashes the files of these LoRAs. It blocks while it reads those that are new."""
    listed, files = list_loras(folder), []
    for name in sorted(names):
        if name not in listed:
            raise Refused(f"lora {name!r} is no longer in lora_dir", "lora")
        labels, experts = [each.label for each in listed[name]], {each.expert for each in listed[name]}
        if len(labels) > 1 and (len(labels) > 2 or experts != {"high", "low"}):
            raise Refused(f"lora {name!r} is in lora_dir twice for one expert: {', '.join(labels)}", "lora")
        for each in listed[name]:
            try:
                files.append(_pin(folder, name, each))
            except BadLora as error:
                raise Refused(f"lora {each.label!r} cannot be used: {error}", "lora") from None
    sizes = (
        (f"in {dtype}", FLOAT_BYTES[dtype] * sum(file.values for file in files), folder.max_bytes),
        # Text encoders may run on the CPU, in float32.
        ("for text encoders", FLOAT_BYTES["fp32"] * sum(f.text_values for f in files), folder.max_text_bytes),
    )
    for what, size, limit in sizes:
        if size > limit:
            raise Refused(
                f"these LoRAs hold {size / 2**20:,.1f} MiB {what}, and lora_dir_gib allows "
                f"{limit / 2**20:,.1f}; use fewer at once, or raise it",
                "lora",
            )
    return tuple(files)


def _files_in(folder: Path) -> dict[str, Path]:
    try:
        entries = sorted(folder.iterdir())
    except OSError:  # it may be made later
        return {}
    files = {}
    for path in entries:
        # Copying tools hide their temporary files with a dot. A name that is not text cannot be sent.
        if path.name.startswith(".") or not path.name.isprintable():
            continue
        if path.suffix.lower() == SUFFIX and _is_file(path):
            files[path.stem] = path
        elif path.name not in EXPERT_FOLDERS and _is_file(path / PEFT_WEIGHTS):
            files[path.name] = path / PEFT_WEIGHTS
    return files


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - pathlib's raises for a folder that we may not enter


def _pin(folder: LoraDir, name: str, file: Listed) -> LoraFile:
    with opened(str(file.path)) as stream:
        status = os.fstat(stream.fileno())
    if status.st_size > folder.max_bytes:
        raise BadLora(
            f"it has {status.st_size / 2**20:,.1f} MiB, "
            f"and lora_dir_gib allows {folder.max_bytes / 2**20:,.1f}"
        )
    settled = time.time() - status.st_ctime > _SETTLED_S
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    facts = (_remembered_facts if settled else _facts)(str(file.path), version)
    config = read_peft_config(file.path.with_suffix(".json"))
    if "lora_alpha" not in (config or ""):  # other tools keep notes under that name
        config = read_peft_config(file.path.with_name(PEFT_CONFIG)) if facts.from_peft else None
    return LoraFile(
        name, file.label, str(file.path), file.expert, config, facts.sha256, facts.values, facts.text_values
    )


class _Facts(NamedTuple):
    sha256: str
    values: int
    text_values: int
    from_peft: bool


def _facts(path: str, version: tuple[int, ...]) -> _Facts:
    """`version` is only a key for the cache."""
    with opened(path) as stream:
        header = read_header(stream)
        stream.seek(0)
        sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
    return _Facts(sha256, header.values(), header.values(text_only=True), _from_peft(path, header))


_remembered_facts = functools.lru_cache(maxsize=4096)(_facts)


def _from_peft(path: str, header: Header) -> bool:
    """Whether an adapter_config.json beside it is its own, though other files may share the folder."""
    return Path(path).name == PEFT_WEIGHTS or any("base_model.model." in name for name in header.keys)
