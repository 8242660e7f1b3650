"""Finished clips and their step dumps, under `data_dir`."""

import contextlib
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from deployments.ingress.errors import ApiError
from deployments.settings.service import Settings

VIDEO, STEPS = ".mp4", ".safetensors"
_ID = re.compile(r"clip_[0-9a-f]{40}")


class Store:
    def __init__(self, settings: Settings) -> None:
        self._keep = settings.keep
        self._clips, self._scratch = Path(settings.data_dir, "clips"), Path(settings.data_dir, "scratch")
        self._dumps = Path(settings.step_dump_dir) if settings.step_dump_dir else None
        for folder in filter(None, (self._clips, self._scratch, self._dumps)):
            folder.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for unfinished files, on the clips' file system so that they move in atomically."""
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    def add(self, video: Path, steps: Path | None, sha256: str) -> str:
        clip = f"clip_{time.time_ns():016x}{secrets.token_hex(12)}"  # sorts by age
        if steps and self._dumps:
            partial = self._dumps / f".{clip}"
            shutil.copyfile(steps, partial)
            partial.replace(self._dumps / f"{sha256}{STEPS}")
        if steps:
            steps.replace(self._clips / f"{clip}{STEPS}")
        video.replace(self._clips / f"{clip}{VIDEO}")
        for old in sorted(self._clips.glob(f"clip_*{VIDEO}"))[: -self._keep]:  # none for `keep: 0`
            old.with_suffix(STEPS).unlink(missing_ok=True)
            old.unlink(missing_ok=True)
        return clip

    def path(self, clip: str, suffix: str) -> Path:
        if not _ID.fullmatch(clip) or not (self._clips / f"{clip}{VIDEO}").exists():
            raise ApiError(404, "there is no such clip; it may have made room for newer ones")
        path = self._clips / f"{clip}{suffix}"
        if not path.exists():
            raise ApiError(404, "this clip has no step dump; ask for one with step_dump")
        return path

    def location(self, clip: str) -> str:
        return str(self._clips / f"{clip}{VIDEO}")
