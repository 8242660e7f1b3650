"""Helpers for building a card from a checkpoint's config files and name. They do not import torch."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from models.errors import SetupError
from models.loading.checkpoint import Checkpoint

ONE_FRAME = {"num_frames": 1, "fps": 1}


def vae_stride(vae: Mapping[str, Any]) -> int:
    """The VAE's spatial compression ratio: every block but the last halves the picture."""
    return 2 ** (len(vae.get("block_out_channels") or [0] * 4) - 1)


def require_components(checkpoint: Checkpoint, family: str, *components: str, **classes: str) -> None:
    """Raises `SetupError` unless the checkpoint has these components. A keyword also fixes the class."""
    found = checkpoint.components()
    if missing := [name for name in (*components, *classes) if name not in found]:
        raise SetupError(
            f"the {family} family needs {', '.join(missing)}, which {checkpoint.source} lacks; "
            "give a complete text-to-image checkpoint"
        )
    for name, wanted in classes.items():
        if found[name][1] != wanted:
            raise SetupError(
                f"the {family} family needs a {wanted}, not {found[name][1]}; try family: generic"
            )


def name_contains(checkpoint: Checkpoint, word: str) -> bool:
    """For recognising a distilled model whose config files are the same as its base model's."""
    path = PurePath(checkpoint.location)
    if path.parent.name == "snapshots":  # the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return word in f"{path.parent.parent.name.rpartition('--')[2]}/{path.name}".lower()
    repository = "" if checkpoint.local else PurePath(checkpoint.source).name
    return word in f"{repository}/{path.name}".lower()
