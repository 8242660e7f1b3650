"""Finds the files that a request names by id, among the caller's own images, clips and jobs."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from deployments.generation.input_files import VIDEO_FIELDS, InputFile, as_fields, input_files
from deployments.jobs.executor import JobExecutor
from deployments.jobs.job import Job
from deployments.jobs.results import require_completed
from deployments.media.costs import video_bytes
from deployments.media.source_video import is_video, last_frames, probe_video
from deployments.runtime.budgets import CODECS, MIB
from deployments.runtime.errors import ApiError
from deployments.storage.files import FileStorage
from models.errors import Refused

MAX_RESULT_BYTES = 2048 * MIB


class OwnResults:
    def __init__(self, executor: JobExecutor) -> None:
        self._store, self._table = executor.store, executor.table
        self._job_files, self._job_inputs = executor.files, executor.inputs

    @contextlib.asynccontextmanager
    async def fetched(self, media: Mapping[str, Any], owners: Sequence[str]) -> AsyncIterator[dict[str, Any]]:
        """`media` with a path in place of each id. The paths are copies, so a result may go meanwhile."""
        files = input_files(media)
        named = [index for index, file in enumerate(files) if isinstance(file.source, dict)]
        with self._store.scratch() if named else contextlib.nullcontext(Path()) as scratch:
            for index in named:
                await self._copy(files[index], owners, path := scratch / str(index))
                files[index] = replace(files[index], source=path)
            yield as_fields(files)

    async def job(self, source: object, owners: Sequence[str]) -> Job | None:
        """The job whose clip a media field names, if it names one."""
        if isinstance(source, dict) and source.get("variant") in (None, "video"):
            return await self._table.get(owners, source["id"])
        return None

    async def _copy(self, file: InputFile, owners: Sequence[str], path: Path) -> None:
        role, variant = file.role, file.source.get("variant")
        try:
            storage, name = await self._locate(file, owners)
            if await asyncio.to_thread(storage.size, name) > MAX_RESULT_BYTES:
                raise Refused(
                    f"{role}: that result is over the limit of {MAX_RESULT_BYTES // MIB:,} MiB", role
                )
            await asyncio.to_thread(storage.copy_out, name, path)
        except FileNotFoundError:
            message = (
                f"{role}: there is no such result; it may have expired or been deleted. An image has an id "
                "only if it was asked for with store: true or response_format: url"
            )
            raise ApiError(404, message, param=role, code="result_not_found") from None
        if variant == "last_frame":
            await CODECS.run(await asyncio.to_thread(video_bytes, path), lambda: _keep_last_frame(path))
        elif not (variant or role in (*VIDEO_FIELDS, "mask")) and await asyncio.to_thread(is_video, path):
            raise Refused(f"{role}: that result is a video; add variant: last_frame beside its id", role)

    async def _locate(self, file: InputFile, owners: Sequence[str]) -> tuple[FileStorage, str]:
        variant, index = file.source.get("variant"), file.source.get("index", 0)
        if job := await self._table.get(owners, file.source["id"]):
            if variant == "input":
                return await asyncio.to_thread(self._job_inputs.locate, job, index)
            require_completed(job, index)
            return await asyncio.to_thread(self._job_files.storage_of, job), job.result["clips"][index][
                "video"
            ]
        name = await asyncio.to_thread(self._store.find, file.source["id"], owners)
        if variant == "input" or index:
            raise Refused(f"{file.role}: only a job has inputs, or more than one clip", file.role)
        return self._store.files, name


def _keep_last_frame(path: Path) -> None:
    video = probe_video(path)
    last_frames(path, 1, video.fps, max(video.size))[0].save(path, "PNG", compress_level=1)
