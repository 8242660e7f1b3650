"""Extends a video by generations in a row, each of which starts from the last frames before it."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from deployments.generation.extension_file import write_extension
from deployments.generation.fit import MAX_DISTORTION, distortion
from deployments.generation.input_files import InputFile
from deployments.generation.read_inputs import (
    MAX_PICTURE_SIDE,
    as_video_frames,
    count_frames,
    read_video_info,
    with_inputs,
    with_video,
)
from deployments.generation.resolve import Extension, ResolvedRequest
from deployments.generation.tasks import EXTEND, SOURCE_AUDIO
from deployments.generation.writers import OutputFile, raw_frames
from deployments.media.costs import PICTURE_BYTES_PER_PIXEL
from deployments.media.source_video import last_frames
from deployments.media.stored_inputs import OpenSpool, StoredMedia
from deployments.runtime.budgets import CODECS
from models.errors import Refused
from models.spec import MAX_SEED

MAX_GENERATIONS = 64
MAX_NEW_PIXELS = 2**31  # the new frames wait on the disk uncompressed, which takes up to 6 GiB
_SEED_STRIDE = 2**32  # between generations, so that none shares a seed with another clip of the request


async def plan_extension(
    request: ResolvedRequest, source: InputFile, open_spool: OpenSpool
) -> ResolvedRequest:
    """Adds the lengths of the generations, and the source's last frames as the first one's input."""
    spec, card = request.spec, request.model.card
    overlap = card.inputs_of("extend").overlap if spec.task == "extend" else 1
    new_frames = max(1, round(request.fields[EXTEND] * spec.fps))
    lengths = _lengths(request, new_frames, overlap)
    video = await read_video_info(source)
    frames = await count_frames(source, spec.fps) + new_frames
    warnings = request.warnings + request.clip_format.check(request.output_size, spec.fps, frames)
    sound = video.sound if request.fields.get(SOURCE_AUDIO, True) else None
    if sound and not request.clip_format.has_sound:
        warnings.append(f"{request.clip_format.name} has no sound, so the source's is not kept")
    if distortion(video.size, request.kept_size) > MAX_DISTORTION:
        warnings.append(
            "video is {}x{}, and the model sees it stretched to {}x{}; omit width, height and resolution "
            "to keep its proportions".format(*video.size, *request.kept_size)
        )

    def read_tail() -> StoredMedia:
        tail = last_frames(source.source, overlap, spec.fps, MAX_PICTURE_SIDE)
        if len(tail) < overlap:
            raise Refused(
                f"{request.model.name} continues from the last {overlap} frames, and it has {len(tail)}; "
                f"send a longer video{', or task: i2v' if 'i2v' in card.tasks else ''}"
            )
        return StoredMedia.of(spec.conditions[0], as_video_frames(request, tail, "stretch"), open_spool)

    tail = await with_video(source, read_tail, PICTURE_BYTES_PER_PIXEL * overlap * math.prod(video.size))
    extension = Extension(source.source, sound, overlap, lengths, new_frames, frames)
    return with_inputs(replace(request, extension=extension, warnings=list(dict.fromkeys(warnings))), tail)


async def extend(
    request: ResolvedRequest,
    scratch: Path,
    open_spool: OpenSpool,
    generate: Callable[[ResolvedRequest], Awaitable[OutputFile]],
) -> OutputFile:
    """A resumed job finds each finished generation's last checkpoint, so it only decodes those again."""
    assert request.extension is not None
    parts: list[OutputFile] = []
    for index, length in enumerate(request.extension.lengths):
        seed, noise_seed = (
            (first + index * _SEED_STRIDE) % (MAX_SEED + 1)
            for first in (request.spec.seed, request.spec.noise_seed)
        )
        part = replace(
            request, spec=replace(request.spec, num_frames=length, seed=seed, noise_seed=noise_seed)
        )
        if parts:
            part = with_inputs(part, await _tail(request, parts[-1], open_spool))
        parts.append(await generate(part))
    output = await write_extension(request, parts, scratch)
    await asyncio.to_thread(_remove, parts)
    return output


async def _tail(request: ResolvedRequest, part: OutputFile, open_spool: OpenSpool) -> StoredMedia:
    spec, condition = request.spec, request.spec.conditions[0]

    def store() -> StoredMedia:
        frames = map(Image.fromarray, raw_frames(part, spec)[-condition.frames :])
        return StoredMedia.of(condition, frames, open_spool)

    return await CODECS.run(PICTURE_BYTES_PER_PIXEL * spec.width * spec.height, store)


def _lengths(request: ResolvedRequest, new_frames: int, overlap: int) -> tuple[int, ...]:
    """`num_frames` for each generation. The last is only as long as it has to be."""
    spec = request.spec
    if (gain := spec.num_frames - overlap) < 1:
        message = f"num_frames is the length of one generation, so it must be above the overlap of {overlap}"
        raise Refused(message, "num_frames")
    most = min(MAX_GENERATIONS * gain, MAX_NEW_PIXELS // (spec.width * spec.height))
    if new_frames > most:
        seconds = math.floor(10 * most / spec.fps) / 10
        raise Refused(
            f"seconds must be at most {seconds:g} here; extend the result again for more", "seconds"
        )
    whole, rest = divmod(new_frames - 1, gain)
    if whole and spec.step_dump:
        raise Refused(f"step_dump holds one generation, and this extension takes {whole + 1}", "step_dump")
    last = next(count for count in request.model.card.grid.num_frames.values if count > rest + overlap)
    return (*[spec.num_frames] * whole, last)


def _remove(parts: Sequence[OutputFile]) -> None:
    for part in parts:
        part.path.unlink()
