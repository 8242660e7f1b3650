"""Chooses among a component's weight files, such as `model.safetensors` and `model.fp16.safetensors`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models.errors import SetupError
from models.loading.checkpoint import INDEX, Checkpoint, refuse_pointer
from models.loading.listing import is_complete, list_folder

PLAIN = "plain"  # the files that have no variant in their names
# One file, or the index of its shards. The variant stands in one of three places, by library and version.
_ENTRY = re.compile(
    r"(?:diffusion_pytorch_model|pytorch_model|model)(?:\.(?P<before>[\w-]+))?\.(?P<format>safetensors|bin)"
    r"(?P<index>(?:\.(?P<legacy>[\w-]+))?\.index(?:\.(?P<after>[\w-]+))?\.json)?"
)
_SHARD = re.compile(r"-\d{5}-of-\d{5}")


@dataclass(frozen=True)
class Weights:
    variant: str
    entry: str  # the file, or the index of its shards, from the checkpoint's root
    pickled: bool

    def names(self, checkpoint: Checkpoint) -> list[str]:
        if not self.entry.endswith(".json"):
            return [self.entry]
        shards = checkpoint.json(self.entry).get("weight_map")
        if not isinstance(shards, dict):
            raise SetupError(f"{self.entry} in {checkpoint.location} has no weight_map; download it again")
        return sorted({f"{self.entry.rpartition('/')[0]}/{shard}".lstrip("/") for shard in shards.values()})


def choose_weights(checkpoint: Checkpoint, component: str, dtype: str) -> Weights | None:
    """None if the component has no weight files. As in diffusers, it may lack a variant that others have."""
    found = _variants(checkpoint, component)
    if checkpoint.variant not in found:
        _check_variant(checkpoint)
    # After the dtype's own files come those that lose least by being converted to it.
    own = dtype if dtype != "fp32" else PLAIN
    for variant in (checkpoint.variant, own, PLAIN, "fp32", "fp16", "bf16"):
        if variant in found:
            return found[variant]
    if len(found) > 1:
        raise SetupError(
            f"{component} in {checkpoint.location} has several variants; "
            f"set variant to one of {', '.join(found)}"
        )
    return next(iter(found.values()), None)


def variant_arguments(checkpoint: Checkpoint, component: str, dtype: str) -> dict[str, Any]:
    """For `from_pretrained`, which then downloads no other weights."""
    weights = choose_weights(checkpoint, component, dtype)
    variant = weights.variant if weights else checkpoint.variant
    arguments: dict[str, Any] = {} if variant in (None, PLAIN) else {"variant": variant}
    return arguments | ({"use_safetensors": False} if weights and weights.pickled else {})


def check_weights(checkpoint: Checkpoint, dtypes: dict[str, str]) -> None:
    """Refuses files that would not load. `dtypes` has the components to look at, with the dtype of each.

    A component with no weights at all passes, so that a plan can be made from config files alone.
    """
    _check_variant(checkpoint)
    chosen = {name: choose_weights(checkpoint, name, dtype) for name, dtype in dtypes.items()}
    if not (any(chosen.values()) and is_complete(checkpoint)):
        return
    for name, weights in chosen.items():
        present = [f"{name}/{file}" for file in list_folder(checkpoint, name)]
        failure = f"cannot load {name} from {checkpoint.location}"
        files = weights.names(checkpoint) if weights else []
        if lacking := [file for file in files if file not in present]:
            raise SetupError(f"{failure}: it lacks {', '.join(lacking[:5])}; download it again")
        for file in (files if weights else present) if checkpoint.local else ():
            refuse_pointer(Path(checkpoint.source, file))


def _check_variant(checkpoint: Checkpoint) -> None:
    if checkpoint.variant is None:
        return
    if checkpoint.file(INDEX) is None:
        raise SetupError(f"variant applies to the diffusers layout, which {checkpoint.location} is not in")
    found = sorted({variant for name in checkpoint.components() for variant in _variants(checkpoint, name)})
    if found and checkpoint.variant not in found:  # with no weights at all, a plan can still be made
        where = "" if is_complete(checkpoint) else " in the cache, and the hub does not answer"
        raise SetupError(
            f"variant: {checkpoint.location} has no {checkpoint.variant} files{where}; "
            f"valid: auto, {', '.join(found)}"
        )


def _variants(checkpoint: Checkpoint, component: str) -> dict[str, Weights]:
    found: dict[str, Weights] = {}
    matches = [
        _ENTRY.fullmatch(name) for name in list_folder(checkpoint, component) if not _SHARD.search(name)
    ]
    # The last one stays, so safetensors win over pickles, and then shards over one file.
    for match in sorted(filter(None, matches), key=lambda m: (m["format"] != "bin", bool(m["index"]))):
        variant = match["before"] or match["legacy"] or match["after"] or PLAIN
        found[variant] = Weights(variant, f"{component}/{match[0]}".lstrip("/"), match["format"] == "bin")
    return found
