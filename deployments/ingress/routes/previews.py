"""`POST /v1/inputs/preview`: an input as the service decodes it. A browser cannot, or shows it otherwise."""

import contextlib
from typing import Any, Literal

from fastapi import APIRouter, Request
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field

from deployments.generation.input_files import VIDEO_FIELDS, InputFile, input_files, without_base64
from deployments.generation.read_inputs import read_thumbnail, with_video
from deployments.ingress.answers.generation import InputPreview
from deployments.ingress.answers.service import OpenAiError
from deployments.ingress.body import read_json
from deployments.ingress.middleware.caller import caller_of
from deployments.ingress.openapi import errors, openapi_body
from deployments.ingress.own_results import OwnResults
from deployments.ingress.schemas.media import Media
from deployments.media.masks import mask_frames_at
from deployments.media.source_video import count_frames_at, frames_at, is_video, last_frames, probe_video
from deployments.media.thumbnails import data_url
from deployments.runtime.budgets import CODECS
from models.errors import Refused

SIDE = 1024


class PreviewFields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    file: Media
    role: Literal["image", "mask", "video"] = "image"
    frame: Literal["first", "last"] = Field("first", description="Of a video")


def router(results: OwnResults) -> APIRouter:
    routes = APIRouter(responses=errors(OpenAiError))

    @routes.post("/v1/inputs/preview", openapi_extra=openapi_body(PreviewFields))
    async def preview_input(request: Request) -> InputPreview:
        """Upright, in sRGB and on white, before `fit`. A mask is white where it repaints."""
        fields = await read_json(request, PreviewFields)
        if fields.frame == "last" and fields.role != "video":
            raise Refused("only a video has a last frame; omit frame, or send role: video", "frame")
        sent: dict[str, Any] = {fields.role: fields.model_dump(exclude_none=True)["file"]}
        async with results.fetched(sent, caller_of(request).owners) as media:
            (file,) = await without_base64(input_files(media))
            moving_mask = file.role == "mask" and await with_video(file, lambda: is_video(file.source))
            if file.role in VIDEO_FIELDS or moving_mask:
                return await with_video(file, lambda: _of_video(file, fields.frame == "last"))
            size, picture = await read_thumbnail(file, SIDE)
            return await CODECS.run(8 * SIDE**2, lambda: _preview(size, picture))

    return routes


def _of_video(file: InputFile, last: bool) -> InputPreview:
    video, read = probe_video(file.source), mask_frames_at if file.role == "mask" else frames_at
    with contextlib.closing(read(file.source, video.fps, SIDE)) as frames:
        picture = last_frames(file.source, 1, video.fps, SIDE)[0] if last else next(frames)
    return _preview(video.size, picture, video.fps, count_frames_at(file.source, video.fps))


def _preview(
    size: tuple[int, int], picture: Image.Image, fps: float | None = None, frames: int = 1
) -> InputPreview:
    preview = data_url(picture, "PNG" if picture.mode == "L" else "JPEG")  # a mask must stay exact
    return InputPreview(width=size[0], height=size[1], fps=fps, frames=frames, preview=preview)
