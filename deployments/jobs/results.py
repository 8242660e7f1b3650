"""Stores, finds and removes a job's files, which are named `videos/JOB/HOLDER-INDEX.FORMAT`.

The name has the lease's holder, so that two runs of one job never overwrite each other's files.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from deployments.generation.report import stage_seconds
from deployments.generation.writers import OutputFile
from deployments.jobs.job import INPUT_PREFIX, Job
from deployments.jobs.table import JobTable
from deployments.runtime.errors import ApiError
from deployments.storage.clips import STEPS, ClipStore
from deployments.storage.files import FileStorage
from models.errors import Refused

NO_RETRY = {"X-Should-Retry": "false"}  # otherwise the openai client retries a 409
_SWEEP_BATCH = 100


def require_completed(job: Job, index: int) -> None:
    if index >= (n := job.request["n"]):
        raise Refused(f"index must be below n, which is {n} for this job", "index")
    if job.status != "completed":
        why = f"it failed: {job.result['error']['message']}" if job.result else f"it is {job.status}"
        raise ApiError(409, f"the job has no content, because {why}", code="not_completed", headers=NO_RETRY)


class JobFiles:
    def __init__(self, store: ClipStore, table: JobTable, storage_options: Mapping[str, Any]) -> None:
        self._store, self._table, self._options = store, table, storage_options
        self._stuck: set[str] = set()  # jobs whose files this replica failed to remove

    def add(self, job: Job, clips: Sequence[OutputFile]) -> dict[str, Any]:
        """Moves the clips into storage, and returns the job's `result`."""
        files, entries = self._store.files, []
        for index, clip in enumerate(clips):
            stem = f"{job.folder}/{job.holder}-{index}"
            if clip.step_dump:
                self._store.copy_dump(clip.step_dump, clip.sha256)
                files.move_in(clip.step_dump, stem + STEPS, durable=True)
            files.move_in(clip.path, video := stem + clip.path.suffix, durable=True)
            runners_up = {}
            for seed, path in clip.report.runners_up.items():
                runners_up[str(seed)] = f"{stem}-seed-{seed}{path.suffix}"
                files.move_in(path, runners_up[str(seed)], durable=True)
            report = {"video_sha256": clip.sha256, "video_bytes": clip.size}
            report |= clip.report.body(job.created_at)
            steps = clip.step_dump and stem + STEPS
            entries.append({"video": video, "steps": steps, "report": report, "runners_up": runners_up})
        seconds = stage_seconds(span for clip in clips for span in clip.report.spans)
        return {"storage": files.url, "clips": entries, "stage_seconds": seconds}

    def remove_leftovers(self, job: Job, own: bool) -> None:
        """Removes this holder's files if `own`, and otherwise those of all other holders. Inputs stay."""
        files = self._store.files
        names = [name for name in files.names_in(job.folder) if not name.startswith(INPUT_PREFIX)]
        unwanted = [name for name in names if name.startswith(f"{job.holder}-") == own]
        for name in unwanted:
            files.remove(f"{job.folder}/{name}")

    def storage_of(self, job: Job) -> FileStorage:
        """The configured storage, or the one that the job was written to if its files are still there."""
        files, then = self._store.files, job.result.get("storage")
        return files if then in (None, files.url) or files.names_in(job.folder) else self.storage_at(then)

    def storage_at(self, url: str) -> FileStorage:
        same_kind = url.partition("://")[0] == self._store.files.url.partition("://")[0]
        return FileStorage(url, self._options if same_kind else None)

    def missing_error(self, job: Job) -> ApiError:
        message = f"the job's file is no longer in {job.result['storage']}, or this replica cannot reach it"
        return ApiError(404, message, code="file_missing")

    async def remove(self, job: Job) -> bool:
        def remove() -> None:
            (files := self.storage_of(job)).remove(job.folder)
            # The storage may have changed between the job's acceptance and its end.
            if (then := job.request.get("inputs_storage")) not in (
                None,
                job.result.get("storage", files.url),
            ):
                self.storage_at(then).remove(job.folder)

        try:
            await asyncio.to_thread(remove)
        except Exception as error:
            logging.getLogger("ray.serve").warning("Cannot remove the files of %s yet: %s", job.id, error)
            return False
        return True

    async def sweep(self) -> None:
        """Removes expired and deleted jobs: files first, so that a crash leaves no orphaned file."""
        due = await self._table.expired(_SWEEP_BATCH, self._stuck)
        if not due:
            self._stuck.clear()
        for job in due:
            if await self.remove(job):
                await self._table.delete_rows(job.id)
            else:
                self._stuck.add(job.id)
