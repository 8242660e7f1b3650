"""Turns what the stages stream back (steps, sound and frames) into an MP4 or an image file."""

import asyncio
import hashlib
import os
import re
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import save_file

from deployments.generation.report import Report
from deployments.generation.resolve import ResolvedRequest
from deployments.media.mp4 import Mp4Writer
from models.wire import Denoised, Frames, Sound, Span, Step

T = TypeVar("T")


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
    return (ImageWriter if request.image_format else ClipWriter)(request, scratch, index)


class Writer(ABC):
    def __init__(self, request: ResolvedRequest, scratch: Path, index: int) -> None:
        self._request, self._scratch, self._index = request, scratch, index
        self._steps: list[Step] = []
        self._frames: list[np.ndarray] = []

    async def add(self, output: Step | Sound | Frames) -> None:
        if isinstance(output, Step):
            self._steps.append(output)
        elif isinstance(output, Frames) and (self._request.keep_frames or self._request.image_format):
            self._frames.append(self._own_pixels(output))

    @abstractmethod
    async def finish(self, result: Denoised) -> OutputFile: ...

    def close(self) -> None:  # noqa: B027
        """Call it whether or not the run succeeded."""

    def _own_pixels(self, frames: Frames) -> np.ndarray:
        pixels = frames.pixels[self._index]
        if crop := self._request.crop:
            left, top, right, bottom = crop
            return np.ascontiguousarray(pixels[:, top:bottom, left:right])
        return pixels

    def _new_path(self, name: str) -> Path:
        """In a folder of its own, because retries and `best_of` candidates share the scratch folder."""
        return Path(tempfile.mkdtemp(dir=self._scratch), name)

    def _describe(self, path: Path, result: Denoised, frame_count: int) -> OutputFile:
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        dump = None
        if self._request.spec.step_dump:
            save_step_dump(self._step_latents(), dump := path.with_suffix(".safetensors"))
        report = Report.of(self._request, result, self._index, [step.ms for step in self._steps], frame_count)
        frames = np.concatenate(self._frames) if self._request.keep_frames else None
        return OutputFile(path, sha256, path.stat().st_size, dump, report, frames)

    def _step_latents(self) -> dict[str, np.ndarray]:
        dumped = [(step.index, step.latents) for step in self._steps if step.latents]
        return {f"step_{index:03d}": a.data.view(a.dtype).reshape(a.shape) for index, a in dumped}


class ClipWriter(Writer):
    """Encodes frames as they arrive, so that muxing overlaps with the VAE's work."""

    def __init__(self, request: ResolvedRequest, scratch: Path, index: int) -> None:
        super().__init__(request, scratch, index)
        self._path = self._new_path("clip.mp4")
        self._mp4: Mp4Writer | None = None
        self._spans: list[Span] = []
        self._thread = ThreadPoolExecutor(1, "mux")  # only one, so that closing waits for a write in progress

    async def add(self, output: Step | Sound | Frames) -> None:
        await super().add(output)
        if not isinstance(output, Step):
            await self._mux(self._write, output)

    async def finish(self, result: Denoised) -> OutputFile:
        output = await self._mux(self._finish, result)
        output.report.spans.extend(self._spans)
        return output

    def close(self) -> None:
        self._thread.submit(lambda: self._mp4.close() if self._mp4 else None)
        self._thread.shutdown(wait=False)

    async def _mux(self, function: Callable[[Any], T], argument: Any) -> T:
        start = time.time()
        result = await asyncio.wrap_future(self._thread.submit(function, argument))
        self._spans.append(Span("mux", start, time.time()))
        return result

    def _write(self, chunk: Sound | Frames) -> None:
        spec = self._request.spec
        self._mp4 = self._mp4 or Mp4Writer(self._path, self._request.output_size, spec.fps)
        if isinstance(chunk, Sound):
            self._mp4.add_audio(chunk.samples[self._index], chunk.rate, spec.num_frames)
        else:
            self._mp4.add_frames(self._own_pixels(chunk))

    def _finish(self, result: Denoised) -> OutputFile:
        assert self._mp4 is not None
        self._mp4.finish()
        return self._describe(self._path, result, self._mp4.frames)


class ImageWriter(Writer):
    """Touches the disk only in `finish`. Its batch may run on after its own caller has left."""

    async def finish(self, result: Denoised) -> OutputFile:
        start = time.time()
        output = await asyncio.to_thread(self._save, result)
        output.report.effective["batch_size"] = len(result.notes)
        output.report.add_span("image_save", start)
        return output

    def _save(self, result: Denoised) -> OutputFile:
        image_format = self._request.image_format
        assert image_format is not None
        path = self._new_path(f"image.{image_format.name}")
        image = Image.fromarray(self._frames[0][0]).resize(
            self._request.output_size, Image.Resampling.LANCZOS
        )
        image.save(path, quality=image_format.quality, compress_level=1)  # each format reads its own option
        return self._describe(path, result, frame_count=1)

    def _step_latents(self) -> dict[str, np.ndarray]:
        own = slice(self._index, self._index + 1)
        return {name: latents[own] for name, latents in super()._step_latents().items()}


def save_step_dump(tensors: dict[str, np.ndarray], path: Path) -> None:
    try:
        save_file(tensors, path)
    except SafetensorError as error:  # it reports a full disk only in its message
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise
