"""`/v1/clips`: waits for a clip, and serves it afterwards."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from deployments.generation.report import stage_seconds
from deployments.generation.resolve import ResolvedRequest
from deployments.generation.service import GenerationService
from deployments.generation.writers import OutputFile
from deployments.ingress.answers.generation import Clip
from deployments.ingress.answers.service import PlainError
from deployments.ingress.body import forget_body
from deployments.ingress.forms import FORMS, read_fields
from deployments.ingress.inline_files import InlineFile, json_with_files
from deployments.ingress.middleware.caller import caller_of
from deployments.ingress.middleware.errors import route_prefix
from deployments.ingress.openapi import errors, file_answer, openapi_body
from deployments.ingress.own_results import OwnResults
from deployments.ingress.schemas.clips import ClipFields
from deployments.storage.clips import CLIPS, MEDIA_TYPES, STEPS, VIDEO, ClipStore
from deployments.tenants.usage import UsageMeter


def router(
    generation: GenerationService, store: ClipStore, results: OwnResults, answer: str, usage: UsageMeter
) -> APIRouter:
    routes = APIRouter(responses=errors(PlainError))

    def store_clip(clip: OutputFile, owner: str, root: str) -> dict[str, Any]:
        inline = InlineFile(clip.path) if answer == "b64" else None
        clip_id = store.add(clip.path, clip.step_dump, clip.sha256, owner)
        return {
            "id": clip_id,
            "format": clip.path.suffix[1:],
            "video_url": f"{root}/v1/clips/{clip_id}/content",
            **(
                {"video_b64": inline}
                if inline
                else {"video_path": store.location(clip_id, owner, clip.path.suffix)}
            ),
            "video_sha256": clip.sha256,
            "video_bytes": clip.size,
        }

    async def accept(request: Request) -> ResolvedRequest:
        """A function of its own, so that the files are gone from memory once they are decoded."""
        (fields, sent_media), caller = await read_fields(request, ClipFields), caller_of(request)
        async with results.fetched(sent_media, caller.owners) as media:
            return await generation.resolve(
                fields.model_dump(exclude_none=True) | media, tenant=caller.tenant
            )

    @routes.post("/v1/clips", openapi_extra=openapi_body(ClipFields, *FORMS), response_model=Clip)
    async def create_clip(request: Request) -> Response:
        """Generate a clip and wait for it."""
        tenant, resolved = caller_of(request).tenant, await accept(request)
        forget_body(request)
        received = time.time()
        with generation.admission.slot(tenant), store.scratch() as scratch:
            with usage.request(tenant.owner, resolved.model.name, "clips") as add_seconds:
                clip = await generation.generate(resolved, scratch)
                add_seconds(stage_seconds(clip.report.spans))
            stored = await asyncio.to_thread(store_clip, clip, tenant.owner, route_prefix(request.scope))
        return json_with_files(stored | clip.report.body(received))

    @routes.get(
        "/v1/clips/{clip_id}/content", response_class=Response, responses=file_answer(*CLIPS.values())
    )
    @routes.head("/v1/clips/{clip_id}/content", include_in_schema=False)
    async def clip_content(request: Request, clip_id: str) -> Response:
        """The clip's file. Honours `Range`."""
        return await asyncio.to_thread(store.response, clip_id, caller_of(request).owners, VIDEO, request)

    @routes.get(
        "/v1/clips/{clip_id}/steps", response_class=Response, responses=file_answer(MEDIA_TYPES[STEPS])
    )
    async def clip_steps(request: Request, clip_id: str) -> Response:
        """The latents after each step, as safetensors, if the request had `step_dump`."""
        return await asyncio.to_thread(store.response, clip_id, caller_of(request).owners, STEPS, request)

    return routes
