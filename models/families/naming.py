"""A checkpoint's name, for distilled models whose config files are the same as their parent's."""

from pathlib import PurePath

from models.checkpoint import Checkpoint


def name_contains(checkpoint: Checkpoint, word: str) -> bool:
    path = PurePath(checkpoint.source)
    if path.parent.name == "snapshots":  # the hub's cache: models--OWNER--NAME/snapshots/COMMIT
        return word in f"{path.parent.parent.name.rpartition('--')[2]}/{path.name}".lower()
    return word in path.name.lower()
