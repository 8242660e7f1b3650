"""Turns what the stages stream back (steps, sound and frames) into a clip or an image file."""

import asyncio
import contextlib
import hashlib
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from deployments.generation.report import Report
from deployments.generation.resolve import ResolvedRequest
from deployments.generation.step_dump import StepDump
from deployments.media.clip_files import ClipFile, open_clip
from deployments.media.provenance import save_picture
from deployments.runtime.budgets import CODECS
from models.spec import Spec
from models.wire import Denoised, Frames, Sound, Span, Step

T = TypeVar("T")

_FRAMES_IN_FLIGHT = 16  # that have come from the VAE and are not encoded yet
_SAVE_BYTES_PER_PIXEL = {"png": 8, "jpeg": 8, "webp": 24}  # measured, with room for noisy pictures


@dataclass(frozen=True)
class OutputFile:
    """A finished clip or image, still in its scratch folder."""

    path: Path
    sha256: str
    size: int
    step_dump: Path | None
    report: Report
    frames: np.ndarray | None  # uint8 [frames, height, width, 3], if the request has `keep_frames`


def open_writer(request: ResolvedRequest, scratch: Path, index: int) -> "Writer":
    """The writer of item `index` of a batch."""
    kind = ImageWriter if request.image_format else RawWriter if request.extension else ClipWriter
    return kind(request, scratch, index)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.asynccontextmanager
async def decoding(writers: Sequence["Writer"]) -> AsyncIterator[None]:
    """Waits until a batch's frames and encoders fit in memory. Enter it before the VAE is called.

    Leave it after `finish`, or after a failure: whatever was not finished by then is discarded.
    """
    # The writers of a batch share a thread, so only one of them encodes at a time.
    size = sum(writer.frame_bytes for writer in writers) + max(writer.encoder_bytes for writer in writers)
    share = await CODECS.take(size, writers[0].request.ticket)
    thread = ThreadPoolExecutor(1, "encode")
    for writer in writers:
        writer.thread = thread
    try:
        yield
    finally:
        for writer in writers:
            writer.restart_decode()
            writer.thread = None
        thread.submit(share.release)  # after any write in progress, which cannot be cancelled
        thread.shutdown(wait=False)


class Writer(ABC):
    """Lives through all attempts of a request. Sound, frames and `finish` belong inside `decoding`."""

    def __init__(self, request: ResolvedRequest, scratch: Path, index: int) -> None:
        self.request, self._scratch, self._index = request, scratch, index
        self.thread: ThreadPoolExecutor | None = None  # set by `decoding`
        self._step_ms: dict[int, float] = {}
        self._dump: StepDump | None = None
        self._frames: list[np.ndarray] = []

    @property
    def frame_bytes(self) -> int:
        spec = self.request.spec
        return 3 * spec.width * spec.height * min(spec.num_frames, _FRAMES_IN_FLIGHT)

    @property
    @abstractmethod
    def encoder_bytes(self) -> int: ...

    def decoding(self) -> contextlib.AbstractAsyncContextManager[None]:
        return decoding([self])

    async def add(self, output: Step | Sound | Frames) -> None:
        """A step that comes again replaces the earlier one."""
        if isinstance(output, Step):
            self._step_ms[output.index] = output.ms
            if output.latents and self.request.spec.step_dump:
                latents = output.latents.data.view(output.latents.dtype).reshape(output.latents.shape)
                await asyncio.to_thread(self._dump_step, output.index, latents)
        elif isinstance(output, Frames) and (self.request.keep_frames or self.request.image_format):
            self._frames.append(self._own_pixels(output))

    @abstractmethod
    async def finish(self, result: Denoised) -> OutputFile: ...

    def restart_decode(self) -> None:
        """Discards the sound and the frames so far, and keeps the steps."""
        self._frames = []

    def close(self) -> None:
        """Call it whether or not the run succeeded."""
        self.restart_decode()

    async def _in_thread(self, function: Callable[[Any], T], argument: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.thread, function, argument)

    def _dump_step(self, index: int, latents: np.ndarray) -> None:
        self._dump = self._dump or StepDump(self._new_path("steps").parent)
        self._dump.add(index, latents)

    def _own_pixels(self, frames: Frames) -> np.ndarray:
        pixels = frames.pixels[self._index]
        if crop := self.request.crop:
            left, top, right, bottom = crop
            return np.ascontiguousarray(pixels[:, top:bottom, left:right])
        return pixels

    def _new_path(self, name: str) -> Path:
        """In a folder of its own, because retries and `best_of` candidates share the scratch folder."""
        return Path(tempfile.mkdtemp(dir=self._scratch), name)

    def _describe(self, path: Path, result: Denoised, frame_count: int) -> OutputFile:
        dump = None
        if self.request.spec.step_dump:
            (self._dump or StepDump(path.parent)).save(dump := path.with_suffix(".safetensors"))
        step_ms = [ms for _, ms in sorted(self._step_ms.items())]
        report = Report.of(self.request, result, self._index, step_ms, frame_count)
        frames = np.concatenate(self._frames) if self.request.keep_frames and self._frames else None
        return OutputFile(path, file_sha256(path), path.stat().st_size, dump, report, frames)


class ClipWriter(Writer):
    """Encodes frames as they arrive, so that muxing overlaps with the VAE's work."""

    def __init__(self, request: ResolvedRequest, scratch: Path, index: int) -> None:
        super().__init__(request, scratch, index)
        self._clip: ClipFile | None = None
        self._spans: list[Span] = []

    @property
    def encoder_bytes(self) -> int:
        return self.request.clip_format.encoder_bytes(self.request.output_size, self.request.spec.num_frames)

    async def add(self, output: Step | Sound | Frames) -> None:
        self._scratch.mkdir(parents=True, exist_ok=True)  # in case someone has cleared it during the run
        await super().add(output)
        if not isinstance(output, Step):
            await self._mux(self._write, output)

    async def finish(self, result: Denoised) -> OutputFile:
        output = await self._mux(self._finish, result)
        output.report.spans.extend(self._spans)
        return output

    def restart_decode(self) -> None:
        super().restart_decode()
        if self.thread:  # outside `decoding` there is no encoder, or it is being discarded already
            self.thread.submit(self._discard)  # after any write in progress

    async def _mux(self, function: Callable[[Any], T], argument: Any) -> T:
        start = time.time()
        result = await self._in_thread(function, argument)
        self._spans.append(Span("mux", start, time.time()))
        return result

    def _write(self, chunk: Sound | Frames) -> None:
        """The sound comes first, if there is any."""
        request, spec = self.request, self.request.spec
        if self._clip is None:
            sound = (chunk.rate, chunk.samples.shape[1]) if isinstance(chunk, Sound) else None
            path, size = self._new_path(f"clip.{request.clip_format.name}"), request.output_size
            self._clip = open_clip(path, request.clip_format, size, spec.fps, request.provenance, sound)
        if isinstance(chunk, Sound):
            self._clip.add_sound(chunk.samples[self._index], chunk.rate)
        else:
            self._clip.add_frames(self._own_pixels(chunk))

    def _finish(self, result: Denoised) -> OutputFile:
        assert self._clip is not None
        self._clip.finish()
        clip, self._clip = self._clip, None
        return self._describe(clip.path, result, clip.frames)

    def _discard(self) -> None:
        clip, self._clip = self._clip, None
        if clip:
            clip.close()
            clip.path.unlink(missing_ok=True)


class RawWriter(Writer):
    """Keeps one generation of an extension uncompressed, so that the next starts from its exact pixels."""

    _path: Path | None = None

    @property
    def encoder_bytes(self) -> int:
        return 0

    async def add(self, output: Step | Sound | Frames) -> None:
        self._scratch.mkdir(parents=True, exist_ok=True)  # in case someone has cleared it during the run
        if isinstance(output, Step):
            return await super().add(output)
        self._path = self._path or self._new_path("frames.rgb")
        await self._in_thread(partial(self._write, self._path), output)

    async def finish(self, result: Denoised) -> OutputFile:
        assert self._path is not None
        describe = partial(self._describe, self._path, frame_count=self.request.spec.num_frames)
        return await self._in_thread(describe, result)

    def restart_decode(self) -> None:
        self._path = None

    def _write(self, path: Path, chunk: Sound | Frames) -> None:
        if isinstance(chunk, Sound):
            np.savez(path.with_suffix(".npz"), samples=chunk.samples[self._index], rate=chunk.rate)
            return
        with path.open("ab") as file:
            file.write(np.ascontiguousarray(chunk.pixels[self._index]).data)


def raw_frames(output: OutputFile, spec: Spec) -> np.ndarray:
    """What a `RawWriter` wrote, uint8 [frames, height, width, 3]. It is read from the disk as it is used."""
    return np.memmap(output.path, np.uint8, "r").reshape(-1, spec.height, spec.width, 3)


def raw_sound(output: OutputFile) -> tuple[np.ndarray, int] | None:
    """The samples, [channels, time], and their rate."""
    if not (path := output.path.with_suffix(".npz")).exists():
        return None
    with np.load(path) as sound:
        return sound["samples"], int(sound["rate"])


class ImageWriter(Writer):
    """Fails only in `finish`. Its batch may run on after its own caller has left, and its folder has gone."""

    _dump_error: OSError | None = None

    @property
    def encoder_bytes(self) -> int:
        assert self.request.image_format is not None
        width, height = self.request.output_size
        return _SAVE_BYTES_PER_PIXEL[self.request.image_format.name] * width * height

    async def finish(self, result: Denoised) -> OutputFile:
        if self._dump_error:
            raise self._dump_error
        start = time.time()
        output = await self._in_thread(self._save, result)
        output.report.effective["batch_size"] = len(result.notes)
        output.report.add_span("image_save", start)
        return output

    def _save(self, result: Denoised) -> OutputFile:
        image_format = self.request.image_format
        assert image_format is not None
        path = self._new_path(f"image.{image_format.name}")
        image = Image.fromarray(self._frames[0][0]).resize(self.request.output_size, Image.Resampling.LANCZOS)
        save_picture(image, path, image_format.name, image_format.quality, self.request.provenance)
        return self._describe(path, result, frame_count=1)

    def _dump_step(self, index: int, latents: np.ndarray) -> None:
        try:
            super()._dump_step(index, latents[self._index : self._index + 1])
        except OSError as error:
            self._dump_error = error
