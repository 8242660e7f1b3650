"""Follows a job as it changes, for `GET /v1/videos/{id}/events`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from typing import Any

from deployments.jobs.active import ActiveJob
from deployments.jobs.job import DELETED, UNFINISHED, Job
from deployments.jobs.queue import JobQueue
from deployments.jobs.table import DatabaseDown, JobTable

POLL_S = 0.25  # for a job that runs on another replica


async def job_events(
    job: Job, table: JobTable, active_jobs: Mapping[str, ActiveJob], queue: JobQueue, root: str
) -> AsyncIterator[dict[str, Any]]:
    """Yields the job as `GET` shows it, with the latest preview, after each change until it ends."""
    previous = None
    async for now in _follow(job, table, active_jobs):
        event = now.view(root) | {"index": now.state.get("index"), "preview": now.state.get("preview")}
        (place,) = await queue.places([now])
        if (change := (event, place | {"eta_s": None})) != previous:  # `eta_s` alone changes all the time
            yield event | place
        previous = change


async def _follow(job: Job, table: JobTable, active_jobs: Mapping[str, ActiveJob]) -> AsyncIterator[Job]:
    while job.status in UNFINISHED:
        if (active := active_jobs.get(job.id)) and not active.task.done():
            async for job in active.changes():
                yield job
        else:
            yield job
            await asyncio.sleep(POLL_S)
        with contextlib.suppress(DatabaseDown):
            job = await table.get(job.owner, job.id) or replace(job, status=DELETED, state={})
    yield job
