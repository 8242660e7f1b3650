"""Video, image and vision-language models on Ray Serve.

`reelserve.Pipeline` runs a model in your own process, and `reelserve.client` calls a running service.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reelserve.pipeline import Pipeline

__all__ = ["Pipeline"]


def __getattr__(name: str) -> Any:
    """Imports `Pipeline` on first use, so that the command line and Ray's workers start quickly."""
    if name == "Pipeline":
        from reelserve.pipeline import Pipeline

        return Pipeline
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
