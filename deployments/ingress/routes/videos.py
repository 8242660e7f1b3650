"""`/v1/videos`: creates, lists, follows, downloads and deletes jobs, as OpenAI's video API does."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import Field

from deployments.ingress.answers.generation import Validation, Video, VideoDeleted, VideoEvent, VideoList
from deployments.ingress.answers.service import OpenAiError
from deployments.ingress.middleware.caller import caller_of
from deployments.ingress.middleware.errors import route_prefix
from deployments.ingress.openapi import errors, event_answer, file_answer, openapi_body
from deployments.ingress.schemas.openai import MAX_N
from deployments.ingress.schemas.videos import VideoFields
from deployments.ingress.video_form import read_video
from deployments.jobs.events import job_events
from deployments.jobs.executor import JobExecutor, checkpoint_name, split_into_clips
from deployments.jobs.job import ID, UNFINISHED, Job, fields_to_store
from deployments.jobs.queue import JobQueue
from deployments.jobs.results import JobFiles
from deployments.jobs.runner import JobRunner
from deployments.jobs.signed_urls import ROUTE, SignedUrls
from deployments.media import thumbnails
from deployments.media.costs import VIDEO_BYTES_PER_PIXEL
from deployments.runtime import metrics
from deployments.runtime.budgets import CODECS
from deployments.runtime.errors import ApiError
from deployments.settings.validation import otherwise
from deployments.storage.clips import MEDIA_TYPES, STEPS, VIDEO
from deployments.webhooks.sender import WebhookSender
from models.errors import Refused

MAX_PAGE = 100
Variant = Literal["video", "thumbnail", "spritesheet", "steps"]
_NO_RETRY = {"X-Should-Retry": "false"}  # otherwise the openai client retries a 409
_BODY = openapi_body(VideoFields, "application/json", "multipart/form-data")
_FILES = file_answer(MEDIA_TYPES[VIDEO], "image/webp", "image/jpeg", MEDIA_TYPES[STEPS])
_VideoId = Annotated[str, Field(pattern=f"^{ID.pattern}$"), otherwise("send the id of a video")]


def router(
    runner: JobRunner, record: metrics.Record, links: SignedUrls, webhooks: WebhookSender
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

    @routes.post("/v1/videos", openapi_extra=_BODY, response_model=Video)
    async def create_video(
        request: Request, idempotency_key: Annotated[str, Header(max_length=255)] = ""
    ) -> JSONResponse:
        """Store a job and answer at once."""
        fields, picture = await read_video(request)
        caller, key = caller_of(request), _sha256(idempotency_key.encode()) if idempotency_key else None
        digest = await asyncio.to_thread(_digest, fields, picture) if key else None
        while not (key and (job := await table.by_idempotency_key(caller.owners, key, digest))):
            accepted = await _accept(executor, webhooks, request, fields, picture)
            job = Job(caller.owner, accepted | {"digest": digest}, key)
            if await runner.submit(job, picture):
                return JSONResponse(await shown(request, job))
        if job.request["digest"] != digest:
            message = "this Idempotency-Key was used for a different request; send a new key"
            raise ApiError(409, message, code="idempotency_conflict", headers=_NO_RETRY)
        return JSONResponse(await shown(request, current(job)))

    @routes.post("/v1/videos/validate", openapi_extra=_BODY)
    async def validate_video(request: Request) -> Validation:
        """Make the checks of `POST /v1/videos`, and store no job."""
        accepted = await _accept(executor, webhooks, request, *await read_video(request))
        return Validation(warnings=accepted["warnings"])

    @routes.get("/v1/videos", response_model=VideoList)
    async def list_videos(
        request: Request,
        after: _VideoId | None = None,
        limit: Annotated[int, Query(ge=0, le=MAX_PAGE)] = 20,
        order: Literal["asc", "desc"] = "desc",
        status: Literal["queued", "in_progress", "completed", "failed"] | None = None,
    ) -> JSONResponse:
        """This tenant's jobs, by age."""
        # One snapshot both filters and shows this replica's jobs, so that the two cannot disagree.
        running = {job_id: active.job for job_id, active in runner.active.items()}
        owners, newest_first = caller_of(request).owners, order == "desc"
        jobs = await table.page(owners, after, limit + 1, newest_first, status, running.values())
        jobs = [running.get(job.id, job) if job.status in UNFINISHED else job for job in jobs]
        data = await shown_all(request, jobs[:limit])
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return JSONResponse({"object": "list", "data": data, **ends, "has_more": len(jobs) > limit})

    @routes.get("/v1/videos/{video_id}", response_model=Video)
    async def get_video(request: Request, video_id: str) -> JSONResponse:
        view = await shown(request, await find(request, video_id))
        return JSONResponse(view, headers={"OpenAI-Poll-After-Ms": "250"})

    @routes.delete("/v1/videos/{video_id}")
    async def delete_video(request: Request, video_id: str) -> VideoDeleted:
        """Cancel the job if it is unfinished, and remove it with its files."""
        if not (job := await table.mark_deleted(caller_of(request).owners, video_id)):
            raise _not_found()
        runner.cancel(job.id)
        if not job.completed_at:
            record(metrics.JOBS, model=job.request["fields"]["model"], outcome="cancelled")
        elif await executor.files.remove(job):
            await table.delete_rows(job.id)
        return VideoDeleted(id=job.id, object="video.deleted", deleted=True)

    @routes.get("/v1/videos/{video_id}/content", response_class=Response, responses=_FILES)
    @routes.head("/v1/videos/{video_id}/content", include_in_schema=False)
    async def video_content(
        request: Request, video_id: str, variant: Variant = "video", index: Annotated[int, Query(ge=0)] = 0
    ) -> Response:
        """Clip `index` of a completed job. `video` and `steps` honour `Range`."""
        job = await find(request, video_id)
        if index >= (n := job.request["n"]):
            raise Refused(f"index must be below n, which is {n} for this job", "index")
        if job.status != "completed":
            why = f"it failed: {job.result['error']['message']}" if job.result else f"it is {job.status}"
            raise ApiError(
                409, f"the job has no content, because {why}", code="not_completed", headers=_NO_RETRY
            )
        content = partial(_content, executor.files, job, index, variant, request)
        if variant in ("video", "steps"):
            return await asyncio.to_thread(content)
        return await CODECS.run(_decoder_bytes(job), content)

    @routes.get(ROUTE, response_class=Response, responses=file_answer(MEDIA_TYPES[VIDEO]))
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
        response = await asyncio.to_thread(_content, executor.files, job, clip, variant, request)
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


async def _accept(
    executor: JobExecutor,
    webhooks: WebhookSender,
    request: Request,
    fields: VideoFields,
    picture: bytes | None,
) -> dict[str, Any]:
    """Checks the request, and returns the job's `request`."""
    generation, caller, n = executor.generation, caller_of(request), fields.count()
    model = generation.model(fields.model)
    sent, warnings = fields.for_model(model)
    if fields.webhook_url is not None:
        await webhooks.check(fields.webhook_url)
    if picture is not None:
        sent["image"] = picture
    resolved = await generation.resolve(sent, tenant=caller.tenant)
    if n * resolved.fields.get("best_of", 1) > MAX_N:
        raise Refused(f"n x best_of must be at most {MAX_N}", "n")
    split_into_clips(resolved, n)
    await generation.runners[model.name].check_stages()
    return {
        "fields": fields_to_store(resolved),
        "n": n,
        "checkpoint": checkpoint_name(model),
        "warnings": warnings + resolved.warnings,
        "metadata": fields.metadata,
        "request_id": caller.request_id,
        "deadline_s": caller.deadline_s,
        "webhook_url": fields.webhook_url,
    }


def _content(results: JobFiles, job: Job, index: int, variant: Variant, request: Request) -> Response:
    clip, files = job.result["clips"][index], results.storage_of(job)
    try:
        if variant == "video":
            return files.response(clip["video"], MEDIA_TYPES[VIDEO], request)
        if variant == "steps":
            if not clip["steps"]:
                raise ApiError(404, "this job has no step dump; ask for one with step_dump")
            return files.response(clip["steps"], MEDIA_TYPES[STEPS], request)
        with files.open(clip["video"]) as video:
            if variant == "thumbnail":
                return Response(thumbnails.thumbnail(video), media_type="image/webp")
            frames = clip["report"]["effective"]["frames"]
            return Response(thumbnails.spritesheet(video, frames), media_type="image/jpeg")
    except FileNotFoundError:
        raise results.missing_error(job) from None


def _decoder_bytes(job: Job) -> int:
    effective = job.result["clips"][0]["report"]["effective"]
    return VIDEO_BYTES_PER_PIXEL * effective["width"] * effective["height"]


def _digest(fields: VideoFields, picture: bytes | None) -> str:
    """Identifies the request for its idempotency key.

    It is stored. Omitted fields are left out, so that a later release with more fields gets the same digest.
    """
    sent = json.dumps(fields.model_dump(exclude_none=True), sort_keys=True)
    return _sha256(sent.encode() + (picture or b""))


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _not_found() -> ApiError:
    return ApiError(
        404, "there is no such video; it may have expired or been deleted", code="video_not_found"
    )
