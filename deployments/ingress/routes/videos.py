"""`/v1/videos`: lists, follows, downloads and deletes jobs, as OpenAI's video API does."""

import asyncio
import json
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import Field

from deployments.ingress.answers.generation import Video, VideoDeleted, VideoEvent, VideoList
from deployments.ingress.answers.service import OpenAiError
from deployments.ingress.job_content import Variant, content_response, decoder_bytes, input_response
from deployments.ingress.middleware.caller import caller_of
from deployments.ingress.middleware.errors import route_prefix
from deployments.ingress.openapi import errors, event_answer, file_answer
from deployments.ingress.own_results import OwnResults
from deployments.ingress.routes import new_jobs
from deployments.jobs.events import job_events
from deployments.jobs.job import ID, UNFINISHED, Job, Kind
from deployments.jobs.queue import JobQueue
from deployments.jobs.results import NO_RETRY, require_completed
from deployments.jobs.runner import JobRunner
from deployments.jobs.signed_urls import ROUTE, SignedUrls
from deployments.runtime import metrics
from deployments.runtime.budgets import CODECS
from deployments.runtime.errors import ApiError
from deployments.settings.validation import otherwise
from deployments.storage.clips import CLIPS, IMAGES, MEDIA_TYPES
from deployments.webhooks.sender import WebhookSender
from models.errors import Refused
from models.spec import MAX_SEED

MAX_PAGE = 100
_FILES = file_answer(*dict.fromkeys(MEDIA_TYPES.values()))
_VideoId = Annotated[str, Field(pattern=f"^{ID.pattern}$"), otherwise("send the id of a video")]


def router(
    runner: JobRunner, results: OwnResults, record: metrics.Record, links: SignedUrls, webhooks: WebhookSender
) -> APIRouter:
    routes = APIRouter(lifespan=runner.running, responses=errors(OpenAiError))
    executor, table = runner.executor, runner.executor.table
    queue = JobQueue(executor, runner.active)

    def current(job: Job) -> Job:
        """Prefers this replica's copy of a job that it is running, which is newer than the database's."""
        active = runner.active.get(job.id)
        return active.job if active and job.status in UNFINISHED else job

    async def shown_all(request: Request, jobs: list[Job]) -> list[dict[str, Any]]:
        root, places = route_prefix(request.scope), await queue.places(jobs)
        return [links.add_to(job.view(root) | place, root) for job, place in zip(jobs, places, strict=True)]

    async def shown(request: Request, job: Job) -> dict[str, Any]:
        return (await shown_all(request, [job]))[0]

    async def find(request: Request, video_id: str) -> Job:
        if job := await table.get(caller_of(request).owners, video_id):
            return current(job)
        raise _not_found()

    routes.include_router(
        new_jobs.router(runner, results, webhooks, lambda request, job: shown(request, current(job)))
    )

    @routes.get("/v1/videos", response_model=VideoList)
    async def list_videos(
        request: Request,
        after: _VideoId | None = None,
        limit: Annotated[int, Query(ge=0, le=MAX_PAGE)] = 20,
        order: Literal["asc", "desc"] = "desc",
        status: Literal["queued", "in_progress", "completed", "failed"] | None = None,
        kind: Literal[Kind, "all"] = "clip",
    ) -> JSONResponse:
        """This tenant's jobs, by age."""
        # One snapshot both filters and shows this replica's jobs, so that the two cannot disagree.
        running = {job_id: active.job for job_id, active in runner.active.items()}
        owners, newest_first = caller_of(request).owners, order == "desc"
        only = None if kind == "all" else kind
        jobs = await table.page(owners, after, limit + 1, newest_first, status, running.values(), only)
        jobs = [running.get(job.id, job) if job.status in UNFINISHED else job for job in jobs]
        data = await shown_all(request, jobs[:limit])
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return JSONResponse({"object": "list", "data": data, **ends, "has_more": len(jobs) > limit})

    @routes.get("/v1/videos/{video_id}", response_model=Video)
    async def get_video(request: Request, video_id: str) -> JSONResponse:
        view = await shown(request, await find(request, video_id))
        return JSONResponse(view, headers={"OpenAI-Poll-After-Ms": "250"})

    @routes.delete("/v1/videos/{video_id}")
    async def delete_video(request: Request, video_id: str, only_unfinished: bool = False) -> VideoDeleted:
        """Cancel the job if it is unfinished, and remove it with its files."""
        if not (job := await table.mark_deleted(caller_of(request).owners, video_id, only_unfinished)):
            message = f"the job has already {(await find(request, video_id)).status}, so it is kept"
            raise ApiError(409, message, code="already_finished", headers=NO_RETRY)
        runner.cancel(job.id)
        if not job.completed_at:
            record(metrics.JOBS, model=job.request["fields"]["model"], outcome="cancelled")
        elif await executor.files.remove(job):
            await table.delete_rows(job.id)
        return VideoDeleted(id=job.id, object="video.deleted", deleted=True)

    @routes.get("/v1/videos/{video_id}/content", response_class=Response, responses=_FILES)
    @routes.head("/v1/videos/{video_id}/content", include_in_schema=False)
    async def video_content(
        request: Request,
        video_id: str,
        variant: Variant = "video",
        index: Annotated[int, Query(ge=0)] = 0,
        seed: Annotated[int | None, Query(ge=0, le=MAX_SEED, description="Of a best_of candidate")] = None,
    ) -> Response:
        """Clip `index` of a completed job, or input `index` of any job. Stored files honour `Range`."""
        job = await find(request, video_id)
        if seed is not None and variant in ("input", "steps"):
            raise Refused(f"a candidate has no {variant} of its own; omit seed", "seed")
        if variant == "input":
            return await asyncio.to_thread(input_response, executor.inputs, job, index, request)
        require_completed(job, index)
        content = partial(content_response, executor.files, job, index, variant, request, seed)
        if variant in ("video", "steps"):
            return await asyncio.to_thread(content)
        return await CODECS.run(decoder_bytes(job), content)

    @routes.get(ROUTE, response_class=Response, responses=file_answer(*(CLIPS | IMAGES).values()))
    @routes.head(ROUTE, include_in_schema=False)
    async def signed_content(
        request: Request,
        video_id: str,
        index: str = "",
        expires: str = "",
        signature: str = "",
        variant: Annotated[Literal["video"], otherwise("a signed_url gives only the video")] = "video",
    ) -> Response:
        """What a job's `signed_url` names. It needs no API key, and honours `Range`."""
        clip = links.check(video_id, index, expires, signature)
        if not (job := await table.get_any(video_id)):
            raise _not_found()
        response = await asyncio.to_thread(content_response, executor.files, job, clip, variant, request)
        response.headers["Cache-Control"] = "private, no-cache"  # or a cache could outlive the link
        return response

    # The job is found in a dependency, because a generator could no longer answer 404.
    @routes.get(
        "/v1/videos/{video_id}/events",
        response_class=EventSourceResponse,
        responses=event_answer(VideoEvent, OpenAiError),
    )
    async def video_events(
        request: Request, job: Annotated[Job, Depends(find)]
    ) -> AsyncIterator[ServerSentEvent]:
        """Server-sent events with the stage, the step and a small preview, until the job ends."""
        async for event in job_events(job, table, runner.active, queue, route_prefix(request.scope)):
            yield ServerSentEvent(raw_data=json.dumps(links.add_to(event, route_prefix(request.scope))))

    return routes


def _not_found() -> ApiError:
    return ApiError(
        404, "there is no such video; it may have expired or been deleted", code="video_not_found"
    )
