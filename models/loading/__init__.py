"""From a checkpoint's files to modules on a device. Only `loader` and `device` import torch."""

from typing import Any


def __getattr__(name: str) -> Any:
    """Plug-ins import `Loader` from here. It is looked up on first use, because it imports torch."""
    if name != "Loader":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from models.loading.loader import Loader

    return Loader
