"""`/v1/images/generations`, as the OpenAI client sends it."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from deployments.generation.report import stage_seconds
from deployments.generation.resolve import ResolvedRequest
from deployments.generation.service import GenerationService
from deployments.generation.writers import OutputFile
from deployments.ingress.answers.generation import Images, Validation
from deployments.ingress.answers.service import OpenAiError
from deployments.ingress.body import forget_body, read_json
from deployments.ingress.inline_files import InlineFile, json_with_files
from deployments.ingress.middleware.caller import caller_of
from deployments.ingress.middleware.errors import route_prefix
from deployments.ingress.openapi import errors, file_answer, openapi_body
from deployments.ingress.schemas.images import Format, ImageFields
from deployments.storage.clips import ClipStore
from deployments.tenants.usage import UsageMeter
from models.errors import Refused


def router(generation: GenerationService, store: ClipStore, usage: UsageMeter) -> APIRouter:
    routes = APIRouter(responses=errors(OpenAiError))

    def entry(image: OutputFile, fields: ImageFields, owner: str, root: str) -> dict[str, Any]:
        effective = image.report.effective
        item = {name: effective[name] for name in ("seed", "noise_seed", "noise_sha256")}
        item["sha256"] = image.sha256
        if effective.get("enhance_prompt"):
            item["revised_prompt"] = effective["prompt"]
        if fields.response_format == "b64_json":
            item["b64_json"] = InlineFile(image.path)
        if fields.wants_url() or image.step_dump:
            item["id"] = store.add(image.path, image.step_dump, image.sha256, owner)
        if fields.wants_url():
            item["url"] = f"{root}/v1/images/{item['id']}/content.{fields.output_format}"
        return item

    async def accept(request: Request, fields: ImageFields) -> list[ResolvedRequest]:
        """Checks the request, and returns one for each image."""
        tenant = caller_of(request).tenant
        resolved = await generation.resolve(fields.clip_fields(), fields.image_format(), tenant=tenant)
        fields.image = fields.metadata = None
        forget_body(request)
        if fields.count() > 1 and resolved.fields.get("best_of", 1) > 1:
            raise Refused("n and best_of would use the same seeds; send only one of them", "best_of")
        return resolved.with_consecutive_seeds(fields.count())

    @routes.post("/v1/images/validate", openapi_extra=openapi_body(ImageFields))
    async def validate_images(request: Request) -> Validation:
        """Make the checks of `/v1/images/generations`, and generate nothing."""
        requests = await accept(request, await read_json(request, ImageFields))
        return Validation(warnings=requests[0].warnings)

    @routes.post("/v1/images/generations", openapi_extra=openapi_body(ImageFields), response_model=Images)
    async def create_images(request: Request) -> Response:
        """Generate `n` images and wait for them. A video model answers with one frame."""
        fields = await read_json(request, ImageFields)
        requests = await accept(request, fields)
        received, owner = time.time(), caller_of(request).owner
        root = f"{request.url.scheme}://{request.url.netloc}{route_prefix(request.scope)}"
        with generation.admission.slot(caller_of(request).tenant), store.scratch() as scratch:
            tasks = [asyncio.create_task(generation.generate(each, scratch)) for each in requests]
            try:
                with usage.request(owner, requests[0].model.name, "images") as add_seconds:
                    images = await asyncio.gather(*tasks)
                    add_seconds(stage_seconds(span for image in images for span in image.report.spans))
            finally:
                for task in tasks:
                    task.cancel()
            data = await asyncio.to_thread(lambda: [entry(image, fields, owner, root) for image in images])
        report = images[0].report
        report.spans = [span for image in images for span in image.report.spans]
        report.warnings = list(dict.fromkeys(text for image in images for text in image.report.warnings))
        report.effective |= {"n": len(data), "output_format": fields.output_format}
        report.effective |= fields.model_dump(
            include={"size", "response_format", "output_compression"}, exclude_none=True
        )
        size = "{}x{}".format(*requests[0].output_size)
        head = {"created": int(received), "data": data, "output_format": fields.output_format, "size": size}
        return json_with_files(head | report.body(received))

    @routes.get(
        "/v1/images/{image_id}/content.{extension}",
        response_class=Response,
        responses=file_answer("image/png", "image/jpeg", "image/webp"),
    )
    async def image_content(request: Request, image_id: str, extension: Format) -> Response:
        """An image that was asked for with `response_format: url`."""
        owners = caller_of(request).owners
        return await asyncio.to_thread(store.response, image_id, owners, f".{extension}", request)

    return routes
