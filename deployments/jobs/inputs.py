"""Keeps a job's input files as they were sent, as `videos/JOB/input-INDEX`, until the job is deleted."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from deployments.generation.input_files import InputFile, as_fields
from deployments.jobs.job import INPUT_PREFIX, Job
from deployments.jobs.results import JobFiles
from deployments.jobs.table import JobTable
from deployments.runtime.errors import ApiError
from deployments.storage.clips import ClipStore
from deployments.storage.files import FileStorage
from models.errors import Refused

RESERVED_S = 2 * 3600  # longer than any upload to the storage may take


class InputsUnreachable(Exception):
    """The storage failed, which may pass."""


class JobInputs:
    def __init__(self, store: ClipStore, table: JobTable, job_files: JobFiles) -> None:
        self._store, self._table, self._job_files = store, table, job_files

    def described(self, files: Sequence[InputFile]) -> dict[str, Any]:
        """What the job's `request` says of them."""
        inputs = [{"role": file.role, "frame": file.frame, "strength": file.strength} for file in files]
        return {"inputs": inputs, "inputs_storage": self._store.files.url} if files else {}

    async def add(self, job: Job, files: Sequence[InputFile]) -> None:
        """Call it before the job is added; if that never happens, the sweep removes them. Paths are moved."""

        def write() -> None:
            with self._store.scratch() as scratch:
                for index, file in enumerate(files):
                    if not isinstance(path := file.source, Path):
                        (path := scratch / str(index)).write_bytes(file.source)
                    self._store.files.move_in(path, _name(job, index), durable=True)

        if files:
            await self._table.reserve(job, RESERVED_S)
            try:
                await asyncio.to_thread(write)
            except Exception:
                await self.discard(job)
                raise

    async def discard(self, job: Job) -> None:
        """For a job that was not added after all."""
        if job.request.get("inputs") and await self._job_files.remove(job):
            await self._table.delete_rows(job.id)

    def locate(self, job: Job, index: int) -> tuple[FileStorage, str]:
        """In the configured storage, or else in the one that the job was accepted with. It blocks."""
        if index >= (count := len(job.request.get("inputs", ()))):
            raise Refused(f"index must be below the number of this job's inputs, which is {count}", "index")
        name = _name(job, index)
        if self._store.files.exists(name):
            return self._store.files, name
        if (then := self._job_files.storage_at(job.request["inputs_storage"])).exists(name):
            return then, name
        raise ApiError(404, f"the job's input is no longer in {then.url}", code="file_missing")

    @contextlib.asynccontextmanager
    async def opened(self, job: Job) -> AsyncIterator[Mapping[str, Any]]:
        """The job's media fields, with paths. Raises `InputsUnreachable`."""
        with contextlib.ExitStack() as cleanup:
            files = []
            for index, entry in enumerate(job.request.get("inputs", ())):
                try:
                    storage, name = await asyncio.to_thread(self.locate, job, index)
                    path = storage.folder / name if storage.folder else None
                    if path is None:
                        path = cleanup.enter_context(self._store.scratch()) / "input"
                        await asyncio.to_thread(storage.copy_out, name, path)
                except ApiError:
                    raise
                except Exception as error:  # each storage has errors of its own
                    raise InputsUnreachable(f"its inputs, which cannot be read: {error}") from error
                files.append(InputFile(source=path, **entry))
            yield as_fields(files)


def _name(job: Job, index: int) -> str:
    return f"{job.folder}/{INPUT_PREFIX}{index}"
