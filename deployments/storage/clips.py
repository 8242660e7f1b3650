"""Keeps the results of `/v1/clips` and the image routes, and gives each request a scratch folder."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from fastapi import Request, Response

from deployments.media import clip_formats
from deployments.runtime.errors import ApiError
from deployments.settings.service import Settings
from deployments.storage.files import FileStorage, copy_whole

VIDEO, STEPS = ".mp4", ".safetensors"
CLIPS = {f".{kind}": media_type for kind, media_type in clip_formats.MEDIA_TYPES.items()}
IMAGES = {f".{kind}": f"image/{kind}" for kind in ("png", "jpeg", "webp")}
MEDIA_TYPES = {**CLIPS, **IMAGES, STEPS: "application/octet-stream"}
MIN_FREE_BYTES = 16 * 2**20
_SCRATCH_PREFIX = "reelserve-"  # the user may have folders of their own beside ours
_ID = re.compile(r"clip_[0-9a-f]{40}")


class ClipStore:
    def __init__(self, settings: Settings) -> None:
        self._keep = settings.keep
        self._dumps = Path(settings.step_dump_dir) if settings.step_dump_dir else None
        if self._dumps:
            self._dumps.mkdir(parents=True, exist_ok=True)
        self._scratch_parent = Path(settings.data_dir, "scratch")
        self._scratch: tuple[Path, int] | None = None  # our folder in it, and the descriptor of its lock
        self.files = FileStorage(settings.storage or settings.data_dir, settings.storage_options)
        with self.scratch() as scratch:
            self.files.check(scratch)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder for one request's unfinished files."""
        with tempfile.TemporaryDirectory(dir=self._own_folder(), ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    def spool(self) -> IO[bytes]:
        """A file without a name, for something that waits. It is gone once it is closed."""
        return tempfile.TemporaryFile(dir=self._own_folder())

    def check_disks(self) -> None:
        """Raises `ApiError` if a new request would have nowhere to write."""
        try:
            folders = [self._own_folder().parent, self.files.folder, self._dumps]
            for folder in filter(None, folders):
                folder.mkdir(parents=True, exist_ok=True)
                if shutil.disk_usage(folder).free < MIN_FREE_BYTES:
                    raise OSError(errno.ENOSPC, f"less than {MIN_FREE_BYTES // 2**20} MiB is free")
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            fault = (
                "there is no room on the service's disk" if full else "the service cannot write to its disk"
            )
            raise ApiError(503, f"{fault}: {error.strerror}", code="disk_full" if full else None) from None

    def _own_folder(self) -> Path:
        """If someone has removed it, it is made again under the name that running requests know."""
        if self._scratch is None:
            self._scratch = _claim_folder(self._scratch_parent)
        elif not (self._scratch[0] / "lock").exists():
            folder, old_lock = self._scratch
            self._scratch = _claim_folder(self._scratch_parent, folder)
            os.close(old_lock)
        return self._scratch[0]

    def sweep_scratch(self) -> None:
        """Removes dead processes' folders. A frozen replica may outlive its replacement's start-up."""
        with contextlib.suppress(OSError), (self._scratch_parent / "lock").open("w") as parent_lock:
            fcntl.flock(parent_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A folder without a lock file may be a live replica's, made again after someone cleared it.
            _remove_unlocked(lock.parent for lock in self._scratch_parent.glob(f"{_SCRATCH_PREFIX}*/lock"))

    def close(self) -> None:
        """Removes this store's scratch folder. The next request would claim a new one."""
        if self._scratch:
            (folder, lock), self._scratch = self._scratch, None
            shutil.rmtree(folder, ignore_errors=True)
            os.close(lock)

    def add(self, video: Path, steps: Path | None, sha256: str, owner: str) -> str:
        clip = f"clip_{time.time_ns():016x}{secrets.token_hex(12)}"  # sorts by age
        try:
            if steps:
                self.copy_dump(steps, sha256)
                self.files.move_in(steps, _name(clip, owner, STEPS))
            self.files.move_in(video, _name(clip, owner, video.suffix))
        except BaseException:
            self.files.remove(_name(clip, owner, STEPS))
            raise
        if self._keep:
            self._prune(clip)
        return clip

    def copy_dump(self, steps: Path, sha256: str) -> None:
        if self._dumps:
            copy_whole(steps, self._dumps / f"{sha256}{STEPS}")

    def find(self, clip: str, owners: Sequence[str], suffixes: Iterable[str] = (*CLIPS, *IMAGES)) -> str:
        """The name of a result's file in the storage. Raises `FileNotFoundError`."""
        names = (_name(clip, owner, suffix) for suffix in suffixes for owner in owners)
        if name := _ID.fullmatch(clip) and next(filter(self.files.exists, names), None):
            return name
        raise FileNotFoundError(clip)

    def response(self, clip: str, owners: str | Sequence[str], suffix: str, request: Request) -> Response:
        """`VIDEO` stands for a clip of any format."""
        owners = [owners] if isinstance(owners, str) else owners
        with contextlib.suppress(FileNotFoundError):
            name = self.find(clip, owners, CLIPS if suffix == VIDEO else [suffix])
            return self.files.response(name, MEDIA_TYPES[Path(name).suffix], request)
        with contextlib.suppress(FileNotFoundError):
            if suffix == STEPS and self.find(clip, owners):
                raise ApiError(404, "this clip has no step dump; ask for one with step_dump")
        raise ApiError(404, "there is no such clip; it may have been removed to make room for newer ones")

    def location(self, clip: str, owner: str, suffix: str = VIDEO) -> str:
        return self.files.location(_name(clip, owner, suffix))

    def _prune(self, added: str) -> None:
        names = [name for name in self.files.names_in("clips") if _ID.match(name)]
        results = sorted(name.partition(".")[0] for name in names if name.endswith((*CLIPS, *IMAGES)))
        kept = results[-self._keep :]
        if len(kept) == self._keep:
            for name in names:
                if name < min(kept[0], added):
                    self.files.remove(f"clips/{name}")


def _name(clip: str, owner: str, suffix: str) -> str:
    return f"clips/{clip}{f'.{owner}' if owner else ''}{suffix}"


def _claim_folder(parent: Path, own: Path | None = None) -> tuple[Path, int]:
    """Makes a folder and locks it. Unlocked folders were left by dead processes, so they are removed."""
    parent.mkdir(parents=True, exist_ok=True)
    with (parent / "lock").open("w") as parent_lock:
        fcntl.flock(parent_lock, fcntl.LOCK_EX)
        # When mending, other replicas' folders may have lost their locks too, so none is removed.
        if not own:
            _remove_unlocked(filter(Path.is_dir, parent.glob(f"{_SCRATCH_PREFIX}*")))
        own = own or Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=parent))
        own.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(own / "lock", os.O_CREAT | os.O_WRONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return own, descriptor


def _remove_unlocked(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError), (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
