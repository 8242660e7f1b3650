"""Decodes a request's pictures and videos within the memory budget, and keeps them on the disk."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from PIL import Image

from deployments.generation.exact_size import Size, place_picture
from deployments.generation.fit import MAX_DISTORTION, distortion, fitted, stretch_warning
from deployments.generation.input_files import VIDEO_FIELDS, InputFile, naming_the_field
from deployments.generation.resolve import ResolvedRequest
from deployments.media.costs import PICTURE_BYTES_PER_PIXEL, picture_bytes, video_bytes
from deployments.media.masks import load_mask, mask_frames_at
from deployments.media.media_file import MAX_FILE_BYTES
from deployments.media.pictures import load_picture
from deployments.media.source_video import VideoInfo, count_frames_at, frames_at, is_video, probe_video
from deployments.media.stored_inputs import OpenSpool, StoredInputs, StoredMedia
from deployments.runtime.budgets import CODECS, MIB
from models.errors import Refused
from models.spec.tasks import Condition

MAX_PICTURE_SIDE = 4096  # no model needs more
T = TypeVar("T")


async def read_inputs(
    request: ResolvedRequest, files: Sequence[InputFile], open_spool: OpenSpool
) -> ResolvedRequest:
    """`files` are in the order of the spec's `conditions`."""
    stored, warnings = [], list(request.warnings)
    for file, condition in zip(files, request.spec.conditions, strict=True):
        stored.append(await _Reader(request, file, condition, open_spool, warnings).read())
    return with_inputs(replace(request, warnings=list(dict.fromkeys(warnings))), *stored)


def with_inputs(request: ResolvedRequest, *media: StoredMedia) -> ResolvedRequest:
    spec = replace(request.spec, conditions=tuple(each.condition for each in media))
    return replace(request, spec=spec, inputs=StoredInputs(media))


async def read_size(file: InputFile) -> Size:
    return await _with_picture(file, lambda data: _load(file, data).size)


async def read_thumbnail(file: InputFile, side: int) -> tuple[Size, Image.Image]:
    """A picture's or a mask's size, and the picture shrunk to at most `side` pixels a side."""

    def shrunk(data: bytes) -> tuple[Size, Image.Image]:
        size = (picture := _load(file, data)).size
        picture.thumbnail((side, side), Image.Resampling.LANCZOS)
        return size, picture

    return await _with_picture(file, shrunk)


async def read_video_info(file: InputFile) -> VideoInfo:
    return await with_video(file, lambda: probe_video(file.source))


async def count_frames(file: InputFile, fps: float) -> int:
    return await with_video(file, lambda: count_frames_at(file.source, fps))


async def with_video(file: InputFile, work: Callable[[], T], more_bytes: int = 0) -> T:
    """Runs `work` in a thread, once there is memory to decode the file."""
    with naming_the_field(file.role):
        return await CODECS.run(await asyncio.to_thread(video_bytes, file.source) + more_bytes, work)


def in_frame(request: ResolvedRequest, picture: Image.Image, fit: str) -> Image.Image:
    """The picture as the stages get it. If the result is cropped, it fills the part that is kept."""
    picture = fitted(picture, request.kept_size, fit)
    frame = request.spec.width, request.spec.height
    return place_picture(picture, frame, request.crop) if request.crop else picture


def as_video_frames(
    request: ResolvedRequest, frames: Iterable[Image.Image], fit: str
) -> Iterator[Image.Image]:
    size = request.spec.width, request.spec.height
    return (in_frame(request, frame, fit).resize(size, Image.Resampling.LANCZOS) for frame in frames)


class _Reader:
    def __init__(
        self,
        request: ResolvedRequest,
        file: InputFile,
        condition: Condition,
        open_spool: OpenSpool,
        warnings: list[str],
    ) -> None:
        self._request, self._file, self._condition = request, file, condition
        self._open_spool, self._warnings = open_spool, warnings
        self._fit = request.fields.get("fit", "stretch")

    async def read(self) -> StoredMedia:
        file, spec = self._file, self._request.spec
        moving_mask = file.role == "mask" and spec.num_frames > 1
        if file.role in VIDEO_FIELDS or (
            moving_mask and await with_video(file, lambda: is_video(file.source))
        ):
            return await with_video(file, self._video, PICTURE_BYTES_PER_PIXEL * spec.width * spec.height)
        return await _with_picture(file, self._picture)

    def _picture(self, data: bytes) -> StoredMedia:
        request, picture = self._request, _load(self._file, data)
        if self._file.role == "mask" and not picture.getbbox():
            self._warnings.append("mask marks nothing: transparent, or else white, is what is repainted")
        request.model.family.check_picture(request.spec, picture.size)
        if self._file.role != "reference_images":  # those are looked at, and do not become a frame
            self._note_stretch(picture.size)
            picture = in_frame(request, picture, self._fit)
        return StoredMedia.of(self._condition, [picture], self._open_spool)

    def _video(self) -> StoredMedia:
        spec, read = self._request.spec, mask_frames_at if self._file.role == "mask" else frames_at
        with contextlib.closing(read(self._file.source, spec.fps, MAX_PICTURE_SIDE)) as frames:
            self._note_stretch((first := next(frames)).size)
            wanted = itertools.islice(itertools.chain([first], frames), spec.num_frames)
            sized = as_video_frames(self._request, wanted, self._fit)
            stored = StoredMedia.of(self._condition, sized, self._open_spool)
        if (count := stored.condition.frames) < spec.num_frames:
            raise Refused(
                f"it has {count} frames at {spec.fps:g} fps, and the request needs {spec.num_frames}; "
                "send a longer video, or ask for fewer frames"
            )
        return stored

    def _note_stretch(self, size: Size) -> None:
        request, target = self._request, self._request.kept_size
        stretches = request.model.card.inputs_of(request.spec.task).stretches or request.crop
        if self._fit == "stretch" and stretches and distortion(size, target) > MAX_DISTORTION:
            self._warnings.append(stretch_warning(self._file.role, size, target))


async def _with_picture(file: InputFile, work: Callable[[bytes], T]) -> T:
    """Like `with_video`. A file on the disk is read only for a moment, until there is memory to decode it."""

    def data() -> bytes:
        return file.source.read_bytes() if isinstance(file.source, Path) else file.source

    with naming_the_field(file.role):
        size = (await asyncio.to_thread(file.source.stat)).st_size if isinstance(file.source, Path) else 0
        if size > MAX_FILE_BYTES:
            raise Refused(f"the file is over the limit of {MAX_FILE_BYTES // MIB} MiB for a picture")
        decoded_bytes = await CODECS.run(size, lambda: picture_bytes(data()))
        return await CODECS.run(size + decoded_bytes, lambda: work(data()))


def _load(file: InputFile, data: bytes) -> Image.Image:
    picture = load_mask(data) if file.role == "mask" else load_picture(data)
    picture.thumbnail((MAX_PICTURE_SIDE, MAX_PICTURE_SIDE), Image.Resampling.LANCZOS)
    return picture
