"""Shows the progress of a service's start-up: which stages are loading, and how much is downloaded."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from reelserve.cli.console import err, plain, say

QUIET_S = 10  # between lines about a download, when the output is not a terminal


class Downloads:
    """Measures downloads by the growth of the hub's cache, because they happen in other processes."""

    def __init__(self, cache: Path | None = None) -> None:
        from huggingface_hub.constants import HF_HUB_CACHE

        self._cache = cache or Path(HF_HUB_CACHE)
        self._before = self._sizes()

    def describe(self) -> str:
        grown = {name: size - self._before.get(name, 0) for name, size in self._sizes().items()}
        parts = [f"{size / 1e6:,.0f} MB of {name}" for name, size in sorted(grown.items()) if size >= 1e6]
        return f"downloaded {', '.join(parts)}" if parts else ""

    def _sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for blob in self._cache.glob("models--*/blobs/*"):
            name = blob.parts[-3].removeprefix("models--").replace("--", "/")
            with contextlib.suppress(OSError):  # renamed as its download ended
                stat = blob.stat()
                sizes[name] = sizes.get(name, 0) + min(stat.st_size, stat.st_blocks * 512)
        return sizes


class Loading:
    def __enter__(self) -> Self:
        self._downloads, self._began = Downloads(), time.monotonic()
        self._said, self._said_at = ("", ""), self._began
        self._status = err.status("")
        if err.is_terminal:
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        if err.is_terminal:
            self._status.stop()

    def update(self, health: Mapping[str, Any]) -> None:
        from rich.text import Text

        now, stages = time.monotonic(), health.get("stages", {})
        waiting = [name for name, stage in stages.items() if stage["status"] == "loading"]
        state = f"Loading {', '.join(waiting)}" if waiting else "Starting the deployments"
        downloaded = self._downloads.describe()
        line = "; ".join(filter(None, [state, downloaded])) + f" ({now - self._began:.0f} s)"
        if err.is_terminal:
            self._status.update(Text(plain(line)))
        elif state != self._said[0] or (downloaded != self._said[1] and now - self._said_at > QUIET_S):
            self._said, self._said_at = (state, downloaded), now
            say(line)
