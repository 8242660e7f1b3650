"""`/v1/images/generations` and `/v1/images/edits`, as the OpenAI client sends them."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from deployments.generation.report import stage_seconds
from deployments.generation.resolve import ResolvedRequest
from deployments.generation.service import GenerationService
from deployments.generation.tasks import choose_task
from deployments.generation.writers import OutputFile
from deployments.ingress.answers.generation import Images, Validation
from deployments.ingress.answers.service import OpenAiError
from deployments.ingress.body import forget_body
from deployments.ingress.forms import FORMS, read_fields
from deployments.ingress.inline_files import InlineFile, json_with_files
from deployments.ingress.middleware.caller import caller_of
from deployments.ingress.middleware.errors import route_prefix
from deployments.ingress.openapi import errors, file_answer, openapi_body
from deployments.ingress.own_results import OwnResults
from deployments.ingress.schemas.images import Format, ImageEditFields, ImageFields
from deployments.storage.clips import ClipStore
from deployments.tenants.usage import UsageMeter
from models.errors import Refused


def router(
    generation: GenerationService, store: ClipStore, results: OwnResults, usage: UsageMeter
) -> APIRouter:
    routes = APIRouter(responses=errors(OpenAiError))
    body = openapi_body(ImageFields, *FORMS)

    def entry(image: OutputFile, fields: ImageFields, owner: str, root: str) -> dict[str, Any]:
        effective = image.report.effective
        item = {name: effective[name] for name in ("seed", "noise_seed", "noise_sha256")}
        item["sha256"] = image.sha256
        if effective.get("enhance_prompt"):
            item["revised_prompt"] = effective["prompt"]
        if fields.response_format == "b64_json":
            item["b64_json"] = InlineFile(image.path)
        if fields.wants_url() or fields.store or image.step_dump:
            item["id"] = store.add(image.path, image.step_dump, image.sha256, owner)
        if fields.wants_url():
            item["url"] = f"{root}/v1/images/{item['id']}/content.{fields.output_format}"
        return item

    async def accept(
        request: Request, schema: type[ImageFields]
    ) -> tuple[ImageFields, list[ResolvedRequest]]:
        """Checks the request. Returns its fields without the large ones, and a request for each image."""
        (fields, sent_media), caller = await read_fields(request, schema), caller_of(request)
        sent, is_edit = fields.clip_fields(), schema is ImageEditFields
        if is_edit:
            sent["model"] = _editing_model(generation, sent | sent_media)
        async with results.fetched(sent_media, caller.owners) as media:
            resolved = await generation.resolve(
                sent | media, fields.image_format(), tenant=caller.tenant, like_source=is_edit
            )
        fields.metadata = None
        if fields.count() > 1 and resolved.fields.get("best_of", 1) > 1:
            raise Refused("n and best_of would use the same seeds; send only one of them", "best_of")
        return fields, resolved.with_consecutive_seeds(fields.count())

    @routes.post("/v1/images/validate", openapi_extra=body)
    async def validate_images(request: Request) -> Validation:
        """Make the checks of `/v1/images/generations`, and generate nothing."""
        _, requests = await accept(request, ImageFields)
        return Validation(warnings=requests[0].warnings)

    @routes.post("/v1/images/generations", openapi_extra=body, response_model=Images)
    async def create_images(request: Request) -> Response:
        """Generate `n` images and wait for them. A video model answers with one frame."""
        return await generate(request, ImageFields)

    @routes.post(
        "/v1/images/edits", openapi_extra=openapi_body(ImageEditFields, *FORMS), response_model=Images
    )
    async def edit_images(request: Request) -> Response:
        """Redraw, repaint or edit `image`, and wait for `n` results. They have its size by default."""
        return await generate(request, ImageEditFields)

    async def generate(request: Request, schema: type[ImageFields]) -> Response:
        fields, requests = await accept(request, schema)
        forget_body(request)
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
        """An image that was asked for with `response_format: url` or `store`."""
        owners = caller_of(request).owners
        return await asyncio.to_thread(store.response, image_id, owners, f".{extension}", request)

    return routes


def _editing_model(generation: GenerationService, sent: dict[str, Any]) -> str:
    model = generation.model_for(sent)
    if choose_task(model, sent) == "i2v":
        message = f"{model.name} takes image as a clip's first frame, and cannot edit it; use an image model"
        raise Refused(message, "model")
    return model.name
