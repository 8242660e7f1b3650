"""Writes one run's stream of steps, sound and frames to files."""

import asyncio
import hashlib
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from deployments.generation.report import Report
from deployments.generation.resolve import ResolvedRequest
from deployments.media.mp4 import Mp4Writer
from models.wire import Denoised, Frames, Sound, Span, Step

T = TypeVar("T")


@dataclass(frozen=True)
class OutputFile:
    video: Path
    sha256: str
    size: int
    steps: Path | None
    report: Report


class ClipWriter:
    def __init__(self, resolved: ResolvedRequest, folder: Path) -> None:
        self._order = resolved
        self._path = folder / "clip.mp4"
        self._writer: Mp4Writer | None = None
        self._steps: list[Step] = []
        self._spans: list[Span] = []
        self._thread = ThreadPoolExecutor(1, "mux")  # one, so that closing waits for a write in progress

    async def listen(self, event: Step | Sound | Frames) -> None:
        if isinstance(event, Step):
            self._steps.append(event)
        else:
            await self._timed(self._write, event)

    async def finish(self, run: Denoised) -> OutputFile:
        clip = await self._timed(self._finish, run)
        clip.report.spans.extend(self._spans)
        return clip

    def close(self) -> None:
        self._thread.submit(lambda: self._writer.close() if self._writer else None)
        self._thread.shutdown(wait=False)

    async def _timed(self, function: Callable[[Any], T], argument: Any) -> T:
        start = time.time()
        result = await asyncio.wrap_future(self._thread.submit(function, argument))
        self._spans.append(Span("mux", start, time.time()))
        return result

    def _write(self, part: Sound | Frames) -> None:
        spec = self._order.spec
        self._writer = self._writer or Mp4Writer(self._path, self._order.output_size, spec.fps)
        if isinstance(part, Sound):
            self._writer.add_sound(part.samples[0], part.rate, spec.num_frames)
        else:
            self._writer.add_frames(part.pixels[0])

    def _finish(self, run: Denoised) -> OutputFile:
        assert self._writer is not None
        self._writer.finish()
        with self._path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        dump = None
        if self._order.spec.step_dump:
            dump = self._path.with_suffix(".safetensors")
            save_dump(step_tensors(self._steps), dump)
        report = Report.of(self._order, run, 0, [step.ms for step in self._steps], self._writer.frames)
        return OutputFile(self._path, sha256, self._path.stat().st_size, dump, report)


def save_dump(tensors: dict[str, np.ndarray], path: Path) -> None:
    try:
        save_file(tensors, path)
    except SafetensorError as error:  # it hides a full disk in its message
        if found := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from error
        raise


def step_tensors(steps: list[Step]) -> dict[str, np.ndarray]:
    dumped = [(step.index, step.latents) for step in steps if step.latents]
    return {f"step_{index:03d}": a.data.view(a.dtype).reshape(a.shape) for index, a in dumped}
