"""The routes that create a job: `/v1/videos`, its edits, remixes and extensions, and `/v1/images/jobs`."""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request
from fastapi.responses import JSONResponse

from deployments.generation.input_files import as_fields, input_files, without_base64
from deployments.generation.tasks import EXTEND
from deployments.ingress.answers.generation import Validation, Video
from deployments.ingress.forms import FORMS, read_fields
from deployments.ingress.middleware.caller import caller_of
from deployments.ingress.openapi import openapi_body
from deployments.ingress.own_results import OwnResults
from deployments.ingress.schemas.images import ImageJobFields
from deployments.ingress.schemas.openai import MAX_N
from deployments.ingress.schemas.videos import ExtensionFields, VideoFields
from deployments.jobs import repeat
from deployments.jobs.executor import checkpoint_name, split_into_clips
from deployments.jobs.job import Job, fields_to_store
from deployments.jobs.results import NO_RETRY
from deployments.jobs.runner import JobRunner
from deployments.jobs.table import DatabaseDown
from deployments.runtime.errors import ApiError
from deployments.webhooks.sender import WebhookSender
from models.errors import Refused

MAX_METADATA_BYTES = 2**14
_Key = Annotated[str, Header(max_length=255)]
_ROUTES = {"create": repeat.CREATE, "edit": repeat.EDIT, "extension": repeat.EXTENSION, "image": repeat.IMAGE}
Show = Callable[[Request, Job], Awaitable[dict[str, Any]]]


@dataclass(frozen=True)
class _Submission:
    request: Request
    fields: VideoFields | ImageJobFields  # without the media
    media: Mapping[str, Any]
    kind: str = "create"  # or another key of `_ROUTES`


def router(runner: JobRunner, results: OwnResults, webhooks: WebhookSender, show: Show) -> APIRouter:
    routes, creator = APIRouter(), _JobCreator(runner, results, webhooks)
    body = openapi_body(VideoFields, *FORMS)

    async def answer(submission: _Submission, key: str) -> JSONResponse:
        return JSONResponse(await show(submission.request, await creator.create(submission, key)))

    @routes.post("/v1/videos", openapi_extra=body, response_model=Video)
    async def create_video(request: Request, idempotency_key: _Key = "") -> JSONResponse:
        """Store a job and answer at once."""
        return await answer(await _read(request, VideoFields), idempotency_key)

    @routes.post("/v1/videos/validate", openapi_extra=body)
    async def validate_video(request: Request) -> Validation:
        """Make the checks of `POST /v1/videos`, and store no job."""
        submission = await _read(request, VideoFields)
        async with results.fetched(submission.media, caller_of(request).owners) as media:
            return Validation(warnings=(await creator.accept(submission, media))["warnings"])

    @routes.post("/v1/videos/edits", openapi_extra=body, response_model=Video)
    async def edit_video(request: Request, idempotency_key: _Key = "") -> JSONResponse:
        """Redraw `video` to the prompt, as a job. Its size, frame rate and length are the defaults."""
        return await answer(await _read(request, VideoFields, "edit"), idempotency_key)

    @routes.post("/v1/videos/{video_id}/remix", openapi_extra=body, response_model=Video)
    async def remix_video(request: Request, video_id: str, idempotency_key: _Key = "") -> JSONResponse:
        """An edit of a completed job."""
        submission = await _read(request, VideoFields, "edit")
        if "video" in submission.media:
            raise Refused("a remix has its video in the path; omit video, or use /v1/videos/edits", "video")
        media = {**submission.media, "video": {"id": video_id}}
        return await answer(replace(submission, media=media), idempotency_key)

    @routes.post(
        "/v1/videos/extensions", openapi_extra=openapi_body(ExtensionFields, *FORMS), response_model=Video
    )
    async def extend_video(request: Request, idempotency_key: _Key = "") -> JSONResponse:
        """A job whose file is `video` followed by `seconds` more."""
        return await answer(await _read(request, ExtensionFields, "extension"), idempotency_key)

    @routes.post("/v1/images/jobs", openapi_extra=openapi_body(ImageJobFields, *FORMS), response_model=Video)
    async def create_image_job(request: Request, idempotency_key: _Key = "") -> JSONResponse:
        """Store a job that makes images. Follow and download it under `/v1/videos/{id}`."""
        return await answer(await _read(request, ImageJobFields, "image"), idempotency_key)

    return routes


class _JobCreator:
    def __init__(self, runner: JobRunner, results: OwnResults, webhooks: WebhookSender) -> None:
        self._runner, self._results, self._webhooks = runner, results, webhooks
        self._generation, self._table = runner.executor.generation, runner.executor.table
        self._inputs = runner.executor.inputs

    async def create(self, submission: _Submission, idempotency_key: str) -> Job:
        caller = caller_of(submission.request)
        key = _sha256(idempotency_key.encode()) if idempotency_key else None
        digest = await asyncio.to_thread(_digest, submission) if key else None
        while not (key and (job := await self._table.by_idempotency_key(caller.owners, key, digest))):
            async with self._results.fetched(submission.media, caller.owners) as media:
                accepted, files = await self.accept(submission, media), input_files(media)
                request = accepted | self._inputs.described(files) | {"digest": digest}
                job = Job(caller.owner, request, key, kind="image" if submission.kind == "image" else "clip")
                await self._inputs.add(job, files)
            if await self._submit(job):
                return job
        if job.request["digest"] != digest:
            message = "this Idempotency-Key was used for a different request; send a new key"
            raise ApiError(409, message, code="idempotency_conflict", headers=NO_RETRY)
        return job

    async def _submit(self, job: Job) -> bool:
        try:
            added = await self._runner.submit(job)
        except DatabaseDown:  # it may have been added all the same, and then it needs its inputs
            raise
        except ApiError:
            await self._inputs.discard(job)
            raise
        if not added:
            await self._inputs.discard(job)
        return added

    async def accept(self, submission: _Submission, media: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the request, and returns the job's `request`. `media` has no ids."""
        fields, caller, generation = submission.fields, caller_of(submission.request), self._generation
        source = await self._results.job(submission.media.get("video"), caller.owners)
        model, n = generation.model(fields.model), fields.count()
        if like_source := submission.kind in ("edit", "extension"):
            if "video" not in media:
                raise Refused(f"video is required: it is the source of the {submission.kind}", "video")
            asked = (
                fields.clip_fields() | dict(media) | ({EXTEND: 1} if submission.kind == "extension" else {})
            )
            model = generation.model_for(asked, source.model if source else None)
        image_format, image, warnings = None, {}, list[str]()
        if isinstance(fields, ImageJobFields):
            sent, image_format = fields.clip_fields(), fields.image_format()
            image["image"] = fields.model_dump(
                include={"output_format", "output_compression"}, exclude_none=True
            )
        else:
            sent, warnings = (fields.edit_fields(), []) if like_source else fields.for_model(model)
        if source and submission.kind == "edit" and not {"num_frames", "seconds"} & sent.keys():
            sent |= _length_of(source, sent.get("fps"), model.card.grid.num_frames.values)
        if fields.webhook_url is not None:
            await self._webhooks.check(fields.webhook_url)
        sent |= {"model": model.name, **media}
        resolved = await generation.resolve(sent, image_format, tenant=caller.tenant, like_source=like_source)
        if n * resolved.fields.get("best_of", 1) > MAX_N:
            raise Refused(f"n x best_of must be at most {MAX_N}", "n")
        split_into_clips(resolved, n)
        await generation.runners[model.name].check_stages()
        extension = resolved.extension
        return {
            "fields": fields_to_store(resolved),
            "route": _ROUTES[submission.kind],
            "sent_sizes": sorted(repeat.SIZE_FIELDS & sent.keys()),
            **image,
            "n": n,
            "checkpoint": checkpoint_name(model),
            "warnings": warnings + resolved.warnings,
            "metadata": fields.metadata,
            "request_id": caller.request_id,
            "deadline_s": caller.deadline_s,
            "webhook_url": fields.webhook_url,
            "source": source.id if source and like_source else None,
            **({"generations": resolved.generations, "frames": extension.frames} if extension else {}),
        }


def _length_of(source: Job, fps: float | None, valid: range) -> dict[str, int]:
    """A job's clip is redrawn whole, however long it is, unless it is an extension or `fps` changes."""
    fields = source.request["fields"]
    if "generations" in source.request or fps not in (None, fields["fps"]):
        return {}
    return {"num_frames": fields["num_frames"]} if fields["num_frames"] in valid else {}


async def _read(
    request: Request, schema: type[VideoFields | ImageJobFields], kind: str = "create"
) -> _Submission:
    fields, media = await read_fields(request, schema)
    if len(json.dumps(fields.metadata)) > MAX_METADATA_BYTES:
        raise Refused(f"metadata is over the limit of {MAX_METADATA_BYTES:,} bytes", "metadata")
    try:
        json.dumps(fields.metadata, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        raise Refused("metadata must be plain JSON, without NaN or broken characters", "metadata") from None
    return _Submission(request, fields, as_fields(await without_base64(input_files(media))), kind)


def _digest(submission: _Submission) -> str:
    """Identifies the request for its idempotency key.

    It is stored. Omitted fields are left out, so that a later release with more fields gets the same digest.
    """
    digest = hashlib.sha256(
        json.dumps(submission.fields.model_dump(exclude_none=True), sort_keys=True).encode()
    )
    if submission.kind == "image":  # a clip in WebP can have the very same fields
        digest.update(repeat.IMAGE.encode())
    for file in input_files(submission.media):
        if file.role == "image" and isinstance(file.source, bytes):  # as in release 0.1
            digest.update(file.source)
        else:
            source = _sha256(file.source) if isinstance(file.source, bytes) else file.source
            digest.update(
                json.dumps([submission.kind, file.role, file.frame, file.strength, source]).encode()
            )
    return digest.hexdigest()


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
