"""Reads and writes files in a folder or a bucket, through fsspec. Writes are atomic."""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import fsspec
from fastapi import Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from fsspec.implementations.local import LocalFileSystem

from deployments.runtime.errors import ApiError
from models.errors import SetupError

_CHUNK_BYTES = 4 * 2**20
_LOCAL_CHUNK_BYTES = 2**19  # Ray keeps messages under 100 KiB in the proxy's memory, not in its object store
_ATOMIC_UPLOADS = {"s3", "gs", "abfs"}


class FileStorage:
    """Names are relative, with slashes. Every method blocks."""

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        try:
            # Other replicas write here too, so folder listings must not be cached.
            self._fs, self._root = fsspec.url_to_fs(url, **{"use_listings_cache": False, **(options or {})})
        except ImportError as error:
            fix = "run pip install '.[s3]' in the project" if url.startswith("s3") else str(error)
            raise SetupError(f"storage: the driver for {url.partition(':')[0]} is missing: {fix}") from None
        except (ValueError, TypeError) as error:
            raise SetupError(f"storage: {error}") from None
        protocols = self._fs.protocol
        self._local = isinstance(self._fs, LocalFileSystem)
        self._atomic = bool(_ATOMIC_UPLOADS & ({protocols} if isinstance(protocols, str) else set(protocols)))
        self.folder = Path(self._root) if self._local else None
        self.url = self.location("").rstrip("/")

    def check(self, scratch: Path) -> None:
        """Writes a test file at start-up, so that a wrong bucket or password shows before any job runs."""
        name = f".probe-{secrets.token_hex(8)}"
        (scratch / name).write_bytes(b"reelserve")
        try:
            self.move_in(scratch / name, name)
            self.remove(name)
        except Exception as error:
            raise SetupError(f"storage: cannot write to {self.url}: {error}") from None

    def location(self, name: str) -> str:
        """A path, or with remote storage a URL."""
        return self._path(name) if self._local else self._fs.unstrip_protocol(self._path(name))

    def move_in(self, source: Path, name: str, durable: bool = False) -> None:
        """Moves a local file into storage. With `durable`, it also waits for fsync."""
        target = self._path(name)
        if self._local:
            return _move(source, Path(target), durable)
        if self._atomic:
            return self._fs.put_file(str(source), target)
        self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
        try:
            self._fs.put_file(str(source), f"{target}.partial")
            self._fs.mv(f"{target}.partial", target)
        except BaseException:
            self.remove(f"{name}.partial")
            raise

    def exists(self, name: str) -> bool:
        return self._fs.exists(self._path(name))

    def size(self, name: str) -> int:
        return self._fs.size(self._path(name))

    def copy_out(self, name: str, target: Path) -> None:
        self._fs.get_file(self._path(name), str(target))

    def open(self, name: str) -> IO[bytes]:
        return self._fs.open(self._path(name), "rb")

    def names_in(self, folder: str) -> list[str]:
        try:
            if self._local:  # fsspec would ask for every file's size
                return os.listdir(self._path(folder))  # noqa: PTH208
            return [path.rpartition("/")[2] for path in self._fs.ls(self._path(folder), detail=False)]
        except FileNotFoundError:
            return []

    def remove(self, name: str) -> None:
        """A file, or a folder of files. It need not exist."""
        path = self._path(name)
        with contextlib.suppress(FileNotFoundError):
            if not self._fs.isdir(path):
                return self._fs.rm_file(path)
            for inside in self.names_in(name):
                self.remove(f"{name}/{inside}")
            self._fs.rm_file(path) if self._atomic else self._fs.rmdir(path)

    def response(self, name: str, media_type: str, request: Request) -> Response:
        """Honours `Range`. Raises `FileNotFoundError`."""
        path = self._path(name)
        if self._local:
            response = FileResponse(path, media_type=media_type, stat_result=Path(path).stat())
            response.chunk_size = _LOCAL_CHUNK_BYTES
            return response
        size = self._fs.size(path)
        wanted = _range(request.headers.get("range", ""), size)
        start, end = wanted or (0, size)
        headers = {"Accept-Ranges": "bytes", "Content-Length": str(end - start)}
        if wanted:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        chunks = self._chunks(path, start, start if request.method == "HEAD" else end)
        return StreamingResponse(chunks, 206 if wanted else 200, headers, media_type)

    def _chunks(self, path: str, start: int, end: int) -> Iterator[bytes]:
        for at in range(start, end, _CHUNK_BYTES):
            yield self._fs.cat_file(path, start=at, end=min(at + _CHUNK_BYTES, end))

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"


def _move(source: Path, target: Path, durable: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if durable:
        _sync(source)
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy_whole(source, target)
    if durable:
        _sync(target.parent)
        _sync(target.parent.parent)


def copy_whole(source: Path, target: Path) -> None:
    partial = target.with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    try:
        shutil.copyfile(source, partial)
        _sync(partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _range(header: str, size: int) -> tuple[int, int] | None:
    """The start and the end of one range. HTTP lets a server answer any other kind with the whole file."""
    match = re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", header.strip())
    if not match or not any(match.groups()):
        return None
    first, last = match.groups()
    start = int(first) if first else max(0, size - int(last))
    end = min(size, int(last) + 1) if first and last else size
    if start >= end:
        raise ApiError(416, f"the file has {size} bytes", headers={"Content-Range": f"bytes */{size}"})
    return start, end
