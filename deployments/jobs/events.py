"""A job's server-sent events."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace

from deployments.jobs.active import ActiveJob
from deployments.jobs.job import DELETED, UNFINISHED, Job
from deployments.jobs.table import DatabaseDown, JobTable

POLL_S = 0.25  # for a job that another replica holds
KEEP_ALIVE_S = 10


async def events(job: Job, table: JobTable, held: Mapping[str, ActiveJob], root: str) -> AsyncIterator[str]:
    """Each is the job as `GET` shows it, with the latest preview. The last has no unfinished status."""
    last, sent_at = None, time.monotonic()
    async for now in _follow(job, table, held):
        event = now.view(root) | {"index": now.state.get("index"), "preview": now.state.get("preview")}
        if event != last:
            yield f"data: {json.dumps(event)}\n\n"
        elif time.monotonic() - sent_at > KEEP_ALIVE_S:
            yield ": waiting\n\n"
        else:
            continue
        last, sent_at = event, time.monotonic()


async def _follow(job: Job, table: JobTable, held: Mapping[str, ActiveJob]) -> AsyncIterator[Job]:
    while job.status in UNFINISHED:
        if (active := held.get(job.id)) and not active.task.done():
            async for job in active.changes():
                yield job
        else:
            yield job
            await asyncio.sleep(POLL_S)
        with contextlib.suppress(DatabaseDown):
            job = await table.get(job.owner, job.id) or replace(job, status=DELETED, state={})
    yield job
