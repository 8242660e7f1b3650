"""Takes one job from its stored request to its stored end."""

import asyncio
import base64
import contextlib
import copy
import functools
import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from deployments.generation.clip_writer import Clip
from deployments.generation.generator import Generation
from deployments.generation.progress import WATCHER
from deployments.generation.resolve import Order
from deployments.generation.retries import StageFailed
from deployments.ingress.middleware.caller import overdue
from deployments.ingress.middleware.errors import ApiError, as_api_error, printable
from deployments.jobs.active import Live
from deployments.jobs.job import Job
from deployments.jobs.results import Results
from deployments.jobs.table import DatabaseDown, Table
from deployments.planning.served_models import Model
from deployments.runtime import metrics
from deployments.storage.clips import Store
from models.errors import Refused
from models.spec import SCHEDULE_FIELDS

logger = logging.getLogger("ray.serve")

MAX_STARTS = 5  # a job that brings its ingress down must not do so for ever
PAUSE_S = 2


class NotHere(Exception):
    """This service's config cannot run the job. Another's may, or this one's after a restart."""


def checkpoint_of(model: Model) -> str:
    checkpoint = model.family.checkpoint
    name = "demo" if model.settings.source == "demo" else Path(checkpoint.source).name
    return f"{name}@{checkpoint.revision}" if checkpoint.revision else name


def without_defaults(model: Model) -> Model:
    """A stored request has the defaults that it was accepted with, and must not pick up later ones.

    It omits the settings that had no value, so the card must not fill those in either.
    """
    card, family = model.card, copy.copy(model.family)
    optional = {"negative_prompt", "scheduler"} | ({"flow_shift", *SCHEDULE_FIELDS} & card.settings)
    family.card = replace(card, defaults={k: v for k, v in card.defaults.items() if k not in optional})
    return replace(model, family=family, settings=model.settings.model_copy(update={"defaults": {}}))


def stored_fields(job: Job, model: Model) -> dict[str, Any]:
    fields = dict(job.request["fields"])
    if fields.get("flow_shift") == 1 and "flow_shift" not in model.card.settings:
        del fields["flow_shift"]  # 1 shifts nothing, so the job can run on a sampler that has no shift
    return fields


def items_of(order: Order, n: int) -> list[Order]:
    """Spaced so that no two clips have a `best_of` candidate in common."""
    best_of = order.fields.get("best_of", 1)
    return order.items(n * best_of)[::best_of]


@dataclass(frozen=True)
class Work:
    generation: Generation
    store: Store
    table: Table
    results: Results
    expire_after_s: float | None

    async def run(self, live: Live) -> None:
        """Raises `NotHere`, or `DatabaseDown` before anything has run."""
        job = live.job
        try:
            if job.starts >= MAX_STARTS:
                raise ApiError(500, f"the ingress died {MAX_STARTS} times during this job", code="crashed")
            result = await self._generate(live, await self._order(job))
        except (NotHere, DatabaseDown):
            raise
        except Exception as raised:
            error = as_api_error(raised)
            code = error.code or ("generation_failed" if error.status >= 500 else "invalid_request")
            result = {"error": {"code": code, "message": printable(error)}}
        live.settling = True
        await self._settle(live.job, result)

    async def _order(self, job: Job) -> Order:
        image = {}
        if job.request["fields"]["task"] == "i2v":
            picture = await self.table.picture(job.id)
            image["image"] = (await asyncio.to_thread(base64.b64encode, picture or b"")).decode()
        try:
            model = without_defaults(self.generation.model(job.request["fields"]["model"]))
            order = await self.generation.order(stored_fields(job, model) | image, model)
        except (Refused, ApiError) as error:
            raise NotHere(f"a service that can run it; the last to try said: {error}") from None
        warnings = list(job.request["warnings"])
        if (then := job.request["checkpoint"]) != (now := checkpoint_of(order.model)):
            warnings.append(f"the job was accepted for {then}, but {order.model.name} is now {now}")
        return replace(order, warnings=warnings)

    async def _generate(self, live: Live, order: Order) -> dict[str, Any]:
        while True:
            try:
                with self.store.scratch() as scratch:
                    clips = await self._clips(live, order, scratch)
                    live.settling = True
                    return await asyncio.to_thread(self.results.add, live.job, clips)
            except StageFailed as error:  # the config is at fault, not the job
                live.wait_for(str(error))
            await asyncio.sleep(PAUSE_S)

    async def _clips(self, live: Live, order: Order, scratch: Path) -> list[Clip]:
        async def clip(index: int, item: Order) -> Clip:
            WATCHER.set(functools.partial(live.note, index))
            return await self.generation.clip(item, scratch)

        async def deadline(seconds: float) -> None:
            await live.began.wait()  # time in the queue is not the job's fault
            await asyncio.sleep(seconds)
            raise overdue(seconds)

        request = live.job.request
        try:
            async with asyncio.TaskGroup() as group:
                timer = group.create_task(deadline(request["deadline_s"]))
                tasks = [group.create_task(clip(*each)) for each in enumerate(items_of(order, request["n"]))]
                await asyncio.wait(tasks)
                timer.cancel()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _settle(self, job: Job, result: dict[str, Any]) -> None:
        now, failed = time.time(), "error" in result
        job = replace(
            job,
            status="failed" if failed else "completed",
            state={name: job.state[name] for name in ("progress", "step", "steps") if name in job.state},
            result=result,
            completed_at=now,
            expires_at=self.expire_after_s and now + self.expire_after_s,
        )
        if failed:
            await self._tidy(job, own=True)  # first, because the database may share the full disk
        while True:
            with contextlib.suppress(DatabaseDown):
                ours = await self.table.finish(job)
                break
            await asyncio.sleep(PAUSE_S)
        if ours:
            logger.info(
                "Job %s %s%s", job.id, job.status, f": {result['error']['message']}" if failed else ""
            )
            metrics.JOBS.record(model=job.request["fields"]["model"], outcome=job.status)
        await self._tidy(job, own=not ours)

    async def _tidy(self, job: Job, own: bool) -> None:
        try:
            await asyncio.to_thread(self.results.tidy, job, own)
        except Exception as error:  # they go when the job does
            logger.warning("Cannot remove the spare files of %s: %s", job.id, error)
