"""Runs this replica's jobs, renews their leases, and takes over jobs whose lease has expired.

A job is sent to its model at once and waits at whichever stage is busy. So Serve sees the whole backlog,
and can autoscale each stage by its own queue.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace

from deployments.backends.protocol import Backend
from deployments.generation.service import GenerationService
from deployments.jobs.active import ActiveJob
from deployments.jobs.database import open_database
from deployments.jobs.executor import CannotRunHere, JobExecutor
from deployments.jobs.inputs import JobInputs
from deployments.jobs.job import Job, new_holder
from deployments.jobs.leases import Grace, from_now
from deployments.jobs.results import JobFiles
from deployments.jobs.table import DatabaseDown, JobTable
from deployments.runtime import metrics
from deployments.settings.service import Settings
from deployments.storage.clips import ClipStore
from deployments.tenants.key_history import remember_keys
from deployments.tenants.tenant import Tenants

logger = logging.getLogger("ray.serve")

SAVE_S = 0.25  # how often progress is stored, and so how soon a job deleted on another replica stops
POLL_S = 1


class JobRunner:
    def __init__(self, executor: JobExecutor, backend: Backend, lease_s: float) -> None:
        self.active: dict[str, ActiveJob] = {}
        self.health = {"status": "ok"}
        self.executor, self._table = executor, executor.table
        self._backend, self._lease_s = backend, lease_s
        self._admission, self._tenants = executor.generation.admission, executor.tenants
        self._unrunnable: set[str] = set()  # jobs that this config cannot run
        self._grace = Grace(lease_s, POLL_S)
        self._renew_at = 0.0

    @contextlib.asynccontextmanager
    async def running(self, _: object) -> AsyncIterator[None]:
        loops = (self._save, SAVE_S), (self._take_over, POLL_S), (self._sweep, POLL_S)
        tasks = [asyncio.create_task(self._repeat(*chore)) for chore in loops]
        yield
        # On shutdown, release the jobs for another replica. This does not count toward `MAX_STARTS`.
        held = list(self.active.values())
        for task in (*tasks, *(active.task for active in held if not active.finishing)):
            task.cancel()
        await asyncio.wait([*tasks, *(active.task for active in held)], timeout=self._lease_s)
        with contextlib.suppress(DatabaseDown):
            await self._table.write({str(active.job.holder): _released(active, None) for active in held})
        await asyncio.to_thread(self._table.close)
        await asyncio.to_thread(self.executor.store.close)

    async def submit(self, job: Job) -> bool:
        """Stores the job and starts it. False if its idempotency key is taken."""

        async def store_and_start() -> bool:
            held = replace(job, holder=new_holder())
            with self._admission.slot(self._tenants.of(job.owner)):
                added = await self._table.add(held, self._lease_s)
            if added:
                self._start(held)
            return added

        return await asyncio.shield(store_and_start())  # the caller may disconnect between the two

    def cancel(self, job_id: str) -> None:
        if (active := self.active.get(job_id)) and not active.finishing:
            active.task.cancel()

    def _start(self, job: Job) -> None:
        active = self.active[job.id] = ActiveJob(job)
        slot = contextlib.ExitStack()
        slot.enter_context(self._admission.slot(self._tenants.of(job.owner), accepted=True))

        def ended(_: object) -> None:
            slot.close()
            del self.active[job.id]
            active.close()

        context = self._backend.detached_context("/v1/videos", job.request["request_id"])
        active.task = asyncio.create_task(self._run(active), context=context)
        active.task.add_done_callback(ended)

    async def _run(self, active: ActiveJob) -> None:
        job = active.job
        holder = str(job.holder)
        with contextlib.suppress(DatabaseDown):  # the lease then expires, and the job runs again
            try:
                await self.executor.run(active)
            except CannotRunHere as reason:
                logger.warning("Job %s waits for %s", job.id, reason)
                self._unrunnable.add(job.id)
                await self._table.write({holder: _released(active, str(reason))})

    async def _save(self) -> None:
        """Stores progress, renews leases, and stops the jobs that are no longer ours."""
        held, now = [(active, active.job) for active in self.active.values()], time.monotonic()
        renewal = {"lease_until": from_now(self._lease_s)} if now >= self._renew_at else {}
        changes = {str(job.holder): active.unsaved() | renewal for active, job in held}
        still_held = await self._table.write(changes) if changes else set()
        if renewal:
            self._renew_at = now + self._lease_s / 4
        for active, job in held:
            active.stored = job
            if job.holder not in still_held and not active.finishing:
                active.task.cancel()

    async def _sweep(self) -> None:
        await asyncio.to_thread(self.executor.store.sweep_scratch)
        await self.executor.files.sweep()

    async def _take_over(self) -> None:
        self._backend.record(metrics.QUEUE_DEPTH, self._admission.admitted)
        try:
            in_grace = not self._grace.is_over(await self._table.clock())
            claimable = await self._table.claimable(only_released=in_grace)
        except DatabaseDown as error:
            self.health |= {"status": "failed", "error": str(error)}
            raise
        self.health |= {"status": "ok"}
        self.health.pop("error", None)
        owners = await self._table.unfinished_owners() if claimable else {}
        for job_id in claimable:
            if job_id in self.active or job_id in self._unrunnable or job_id not in owners:
                continue
            if not self._admission.may_take_over(self._tenants.of(owners[job_id])):
                continue
            if job := await self._table.claim(job_id, self._lease_s):
                logger.info("Taking over job %s of request %s", job.id, job.request["request_id"])
                self._start(job)

    async def _repeat(self, action: Callable[[], Awaitable[None]], period_s: float) -> None:
        while True:
            try:
                await action()
            except DatabaseDown:
                self._grace.restart()
                await asyncio.sleep(POLL_S)
            except Exception:
                logger.exception("A background task of the job runner failed; it will run again")
            await asyncio.sleep(period_s)


def open_runner(
    settings: Settings, generation: GenerationService, store: ClipStore, backend: Backend, tenants: Tenants
) -> JobRunner:
    engine = open_database(settings.database, settings.data_dir)
    remember_keys(engine, tenants)
    table = JobTable(engine)
    files = JobFiles(store, table, settings.storage_options)
    executor = JobExecutor(
        generation,
        store,
        table,
        files,
        JobInputs(store, table, files),
        settings.expire_after_s,
        backend.record,
        settings.checkpoint_every_s,
        tenants,
    )
    return JobRunner(executor, backend, settings.lease_s)


def _released(active: ActiveJob, waiting_for: str | None) -> dict[str, object]:
    state = {"progress": active.job.state["progress"], "waiting_for": waiting_for}
    starts = active.job.starts - active.began.is_set()
    return {"holder": None, "lease_until": 0, "status": "queued", "state": state, "starts": starts}
