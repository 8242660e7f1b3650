"""Runs one job: resolves its stored request, generates its clips, and stores the result or the error."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from deployments.generation.defaults import without_defaults
from deployments.generation.resolve import ResolvedRequest
from deployments.generation.service import GenerationService
from deployments.generation.writers import OutputFile
from deployments.ingress.middleware.errors import as_api_error, printable
from deployments.jobs.active import ActiveJob
from deployments.jobs.checkpoints import JobCheckpoints
from deployments.jobs.inputs import InputsUnreachable, JobInputs
from deployments.jobs.job import Job
from deployments.jobs.results import JobFiles
from deployments.jobs.table import DatabaseDown, JobTable
from deployments.planning.served_models import ServedModel
from deployments.runtime import metrics
from deployments.runtime.budgets import BODIES
from deployments.runtime.errors import ApiError, StageFailed
from deployments.scheduling.ticket import Ticket
from deployments.storage.clips import ClipStore
from deployments.tenants.tenant import Tenants
from models.errors import Refused
from models.families.protocol import can_pause

logger = logging.getLogger("ray.serve")

MAX_STARTS = 5  # after this many, a job that keeps crashing the ingress is failed
PAUSE_S = 2
_KEPT_STATE = "progress", "step", "steps", "revised_prompt", "scores", "resumed_from_step"


class CannotRunHere(Exception):
    """The current config cannot run the job, so it stays queued for a service whose config can."""


def checkpoint_name(model: ServedModel) -> str:
    checkpoint = model.family.checkpoint
    name = "demo" if model.settings.source == "demo" else Path(checkpoint.location).name
    return f"{name}@{checkpoint.revision}" if checkpoint.revision else name


def stored_fields(job: Job, model: ServedModel) -> dict[str, Any]:
    fields = dict(job.request["fields"])
    if fields.get("flow_shift") == 1 and "flow_shift" not in model.card.settings:
        del fields["flow_shift"]  # 1 shifts nothing, so the job can run on a sampler that has no shift
    return fields


def split_into_clips(resolved: ResolvedRequest, n: int) -> list[ResolvedRequest]:
    """One request for each clip. Their seeds are `best_of` apart, so that no two share a candidate."""
    best_of = resolved.fields.get("best_of", 1)
    return resolved.with_consecutive_seeds(n * best_of)[::best_of]


@dataclass(frozen=True)
class JobExecutor:
    generation: GenerationService
    store: ClipStore
    table: JobTable
    files: JobFiles
    inputs: JobInputs
    expire_after_s: float | None
    record: metrics.Record
    checkpoint_every_s: float | None
    tenants: Tenants

    def ticket(self, job: Job) -> Ticket:
        """A job keeps the priority and the place that it was accepted with. Its weight is today's."""
        tenant = self.tenants.of(job.owner)
        return Ticket(tenant.owner, tenant.weight, job.priority, job.created_at)

    async def run(self, active: ActiveJob) -> None:
        """Raises `CannotRunHere`, or `DatabaseDown` before anything has run."""
        job = active.job
        try:
            if job.starts >= MAX_STARTS:
                raise ApiError(500, f"the ingress died {MAX_STARTS} times during this job", code="crashed")
            result = await self._run_with_inputs(active)
        except (CannotRunHere, DatabaseDown):
            raise
        except Exception as raised:
            error = as_api_error(raised)
            code = error.code or ("generation_failed" if error.status >= 500 else "invalid_request")
            result = {"error": {"code": code, "message": printable(error)}}
        active.finishing = True
        await self._store_result(active.job, result)

    async def _run_with_inputs(self, active: ActiveJob) -> dict[str, Any]:
        job = active.job
        if job.format == 1 and job.request["fields"]["task"] == "i2v":
            return await self._generate(active, await self._resolve_with_table_picture(job))
        while True:
            try:
                async with self.inputs.opened(job) as media:
                    return await self._generate(active, await self._resolve(job, media))
            except InputsUnreachable as error:
                active.wait_for(str(error))
            await asyncio.sleep(PAUSE_S)

    async def _resolve_with_table_picture(self, job: Job) -> ResolvedRequest:
        """In the budget, or after a restart all queued jobs would read their pictures at once."""
        async with BODIES.hold(2 * await self.table.picture_bytes(job.id)):  # the driver has a copy
            return await self._resolve(job, {"image": await self.table.picture(job.id) or b""})

    async def _resolve(self, job: Job, media: Mapping[str, Any]) -> ResolvedRequest:
        try:
            model = without_defaults(self.generation.model(job.request["fields"]["model"], by_source=False))
            resolved = await self.generation.resolve(
                {**stored_fields(job, model), **media}, job.image_format, stored_job_model=model
            )
        except (Refused, ApiError) as error:
            raise CannotRunHere(f"a service that can run it; the last to try said: {error}") from None
        warnings = list(job.request["warnings"])
        if (then := job.request["checkpoint"]) != (now := checkpoint_name(resolved.model)):
            warnings.append(f"the job was accepted for {then}, but {resolved.model.name} is now {now}")
        return replace(resolved, warnings=warnings, previews=True, ticket=self.ticket(job))

    async def _generate(self, active: ActiveJob, resolved: ResolvedRequest) -> dict[str, Any]:
        while True:
            try:
                with self.store.scratch() as scratch:
                    clips = await self._clips(active, resolved, scratch)
                    active.finishing = True
                    return await asyncio.to_thread(self.files.add, active.job, clips)
            except StageFailed as error:  # the config is at fault, not the job
                active.wait_for(str(error))
            await asyncio.sleep(PAUSE_S)

    async def _clips(self, active: ActiveJob, resolved: ResolvedRequest, scratch: Path) -> list[OutputFile]:
        async def clip(index: int, item: ResolvedRequest) -> OutputFile:
            on_progress, on_timeline = partial(active.on_progress, index), partial(active.on_timeline, index)
            return await self.generation.generate(
                item, scratch, on_progress, job=active.job.id, on_timeline=on_timeline
            )

        checkpoints = None
        # An image may share its batch, and so its state, with other requests.
        if (
            self.checkpoint_every_s is not None
            and can_pause(resolved.model.family)
            and not resolved.image_format
        ):
            checkpoints = JobCheckpoints(
                active.job, self.store.files, scratch, self.checkpoint_every_s, active.on_checkpoint
            )
        resolved = replace(resolved, checkpoints=checkpoints)
        request = active.job.request
        try:
            async with asyncio.TaskGroup() as group:
                timer = group.create_task(active.running_time.expire_after(request["deadline_s"]))
                tasks = [
                    group.create_task(clip(*each))
                    for each in enumerate(split_into_clips(resolved, request["n"]))
                ]
                await asyncio.wait(tasks)
                timer.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        clips = [task.result() for task in tasks]
        for each in clips:
            each.report.warnings += checkpoints.warnings.values() if checkpoints else ()
        return clips

    async def _store_result(self, job: Job, result: dict[str, Any]) -> None:
        now, failed = time.time(), "error" in result
        job = replace(
            job,
            status="failed" if failed else "completed",
            state={name: job.state[name] for name in _KEPT_STATE if name in job.state},
            result=result,
            completed_at=now,
            expires_at=self.expire_after_s and now + self.expire_after_s,
        )
        if failed:
            await self._free_space(job)  # first, because the database may share the full disk
        while True:
            with contextlib.suppress(DatabaseDown):
                ours = await self.table.finish(job)
                break
            await asyncio.sleep(PAUSE_S)
        if ours:
            logger.info(
                "Job %s %s%s", job.id, job.status, f": {result['error']['message']}" if failed else ""
            )
            self.record(metrics.JOBS, model=job.request["fields"]["model"], outcome=job.status)
        await self._remove_leftovers(job, own=not ours)

    async def _free_space(self, job: Job) -> None:
        """Removes a failed job's files. Its checkpoints stay if another replica may have taken it over."""
        await self._remove_leftovers(job, own=True)
        with contextlib.suppress(DatabaseDown):
            if (stored := await self.table.get_any(job.id)) and stored.holder == job.holder:
                await self._remove_leftovers(job, own=False)

    async def _remove_leftovers(self, job: Job, own: bool) -> None:
        try:
            await asyncio.to_thread(self.files.remove_leftovers, job, own)
        except Exception as error:  # they will be removed with the job
            logger.warning("Cannot remove the leftover files of %s: %s", job.id, error)
