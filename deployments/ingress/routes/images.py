"""`/v1/images/generations`, as the OpenAI client sends it."""

import asyncio
import base64
import time
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from deployments.generation.clip_writer import OutputFile
from deployments.generation.generator import GenerationService
from deployments.generation.image_writer import Stills
from deployments.generation.resolve import ResolvedRequest
from deployments.ingress.body import openapi_body, read_json
from deployments.ingress.middleware.caller import caller_of
from deployments.ingress.middleware.errors import route_prefix
from deployments.ingress.schemas.openai import OpenAiFields
from deployments.storage.clips import ClipStore
from models.errors import Refused

Format = Literal["png", "jpeg", "webp"]
DEFAULT_QUALITY = 95


class ImageFields(OpenAiFields):
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Format = "png"
    output_compression: int | None = Field(None, ge=0, le=100, description="The quality of jpeg and webp")
    # Only the values that ask for nothing more than we do anyway.
    quality: Literal["auto", "standard"] | None = None
    background: Literal["auto", "opaque"] | None = None
    stream: Literal[False] | None = None


def router(generation: GenerationService, store: ClipStore) -> APIRouter:
    routes = APIRouter()
    stills = Stills(generation.chains)

    def entry(clip: OutputFile, fields: ImageFields, owner: str, root: str) -> dict[str, Any]:
        effective = clip.report.effective
        item = {name: effective[name] for name in ("seed", "noise_seed", "noise_sha256")}
        item["sha256"] = clip.sha256
        if effective.get("enhance_prompt"):
            item["revised_prompt"] = effective["prompt"]
        if fields.response_format == "b64_json":
            item["b64_json"] = base64.b64encode(clip.video.read_bytes()).decode()
        if fields.response_format == "url" or clip.steps:
            item["id"] = store.add(clip.video, clip.steps, clip.sha256, owner)
        if fields.response_format == "url":
            item["url"] = f"{root}/v1/images/{item['id']}/content.{fields.output_format}"
        return item

    @routes.post("/v1/images/generations", openapi_extra=openapi_body(ImageFields))
    async def create_images(request: Request) -> JSONResponse:
        """Generate `n` images and wait for them. A video model answers with one frame."""
        fields = await read_json(request, ImageFields)
        requests = await _orders(generation, fields)
        received, owner = time.time(), caller_of(request).owner
        root = f"{request.url.scheme}://{request.url.netloc}{route_prefix(request.scope)}"
        quality = DEFAULT_QUALITY if fields.output_compression is None else fields.output_compression
        with generation.admitted(), store.scratch() as scratch:
            make = partial(stills.image, scratch=scratch, output_format=fields.output_format, quality=quality)
            tasks = [asyncio.create_task(generation.assistant.clip(resolved, make)) for resolved in requests]
            try:
                clips = await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
            data = await asyncio.to_thread(lambda: [entry(clip, fields, owner, root) for clip in clips])
        report = clips[0].report
        report.spans = [span for clip in clips for span in clip.report.spans]
        report.warnings = list(dict.fromkeys(text for clip in clips for text in clip.report.warnings))
        report.effective |= {"n": len(data), "output_format": fields.output_format}
        report.effective |= fields.model_dump(
            include={"size", "response_format", "output_compression"}, exclude_none=True
        )
        size = "{}x{}".format(*requests[0].output_size)
        head = {"created": int(received), "data": data, "output_format": fields.output_format, "size": size}
        return JSONResponse(head | report.body(received))

    @routes.get("/v1/images/{image_id}/content.{extension}")
    async def image_content(request: Request, image_id: str, extension: Format) -> Response:
        """An image that was asked for with `response_format: url`."""
        owner = caller_of(request).owner
        return await asyncio.to_thread(store.response, image_id, owner, f".{extension}", request)

    return routes


async def _orders(generation: GenerationService, fields: ImageFields) -> list[ResolvedRequest]:
    if fields.num_frames not in (None, 1):
        raise Refused("an image has one frame; omit num_frames, or use /v1/videos", "num_frames")
    if fields.audio or fields.fps:
        raise Refused(
            "an image has no sound or frame rate; omit audio and fps", "audio" if fields.audio else "fps"
        )
    if fields.output_compression is not None and fields.output_format == "png":
        raise Refused("output_compression needs output_format jpeg or webp", "output_compression")
    resolved = await generation.order(fields.clip_fields() | {"num_frames": 1, "audio": False})
    if fields.count() > 1 and resolved.fields.get("best_of", 1) > 1:
        raise Refused("n and best_of would use the same seeds; send only one of them", "best_of")
    return resolved.items(fields.count())
