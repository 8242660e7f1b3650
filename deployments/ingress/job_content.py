"""Answers a download of a job's files, and of the pictures that are made from them. It blocks."""

from typing import IO, Any, Literal

from fastapi import Request, Response

from deployments.jobs.inputs import JobInputs
from deployments.jobs.job import Job
from deployments.jobs.results import JobFiles
from deployments.media import thumbnails
from deployments.media.costs import VIDEO_BYTES_PER_PIXEL
from deployments.media.provenance import Provenance
from deployments.runtime.errors import ApiError
from deployments.storage.clips import MEDIA_TYPES, STEPS
from models.errors import Refused

Variant = Literal["video", "thumbnail", "spritesheet", "last_frame", "steps", "input"]


def content_response(
    results: JobFiles, job: Job, index: int, variant: Variant, request: Request, seed: int | None = None
) -> Response:
    clip, files = job.result["clips"][index], results.storage_of(job)
    name = _file_of(clip, seed)
    try:
        if variant == "video":
            return files.response(name, MEDIA_TYPES[f".{job.file_format}"], request)
        if variant == "steps":
            if not clip["steps"]:
                raise ApiError(404, "this job has no step dump; ask for one with step_dump")
            return files.response(clip["steps"], MEDIA_TYPES[STEPS], request)
        with files.open(name) as file:
            return _picture(job, file, variant, clip["report"]["effective"]["frames"])
    except FileNotFoundError:
        raise results.missing_error(job) from None


def input_response(inputs: JobInputs, job: Job, index: int, request: Request) -> Response:
    """A user's file is never given a type that a browser would run."""
    files, name = inputs.locate(job, index)
    response = files.response(name, "application/octet-stream", request)
    response.headers["X-Content-Type-Options"] = "nosniff"
    return response


def decoder_bytes(job: Job) -> int:
    effective = job.result["clips"][0]["report"]["effective"]
    return VIDEO_BYTES_PER_PIXEL * effective["width"] * effective["height"]


def _file_of(clip: dict[str, Any], seed: int | None) -> str:
    files = {str(clip["report"]["effective"]["seed"]): clip["video"], **clip.get("runners_up", {})}
    if seed is not None and str(seed) not in files:
        raise ApiError(404, f"no candidate with seed {seed} is stored; stored: {', '.join(sorted(files))}")
    return clip["video"] if seed is None else files[str(seed)]


def _picture(job: Job, file: IO[bytes], variant: Variant, frames: int) -> Response:
    if job.kind == "image":
        if variant != "thumbnail":
            raise Refused(f"this job makes images, which have no {variant}; omit variant", "variant")
        return Response(thumbnails.still_thumbnail(file), media_type="image/webp")
    clip_format = job.request["fields"].get("output_format", "mp4")
    if variant == "thumbnail":
        return Response(thumbnails.thumbnail(file, clip_format), media_type="image/webp")
    if variant == "last_frame":
        picture = thumbnails.last_frame(file, clip_format, Provenance(job.model))
        return Response(picture, media_type="image/png")
    return Response(thumbnails.spritesheet(file, frames, clip_format), media_type="image/jpeg")
