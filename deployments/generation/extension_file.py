"""Writes an extension's file: the source's frames and sound, and then each generation without its overlap."""

import asyncio
import contextlib
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from deployments.generation.input_files import naming_the_field
from deployments.generation.report import Report
from deployments.generation.resolve import Extension, ResolvedRequest
from deployments.generation.writers import OutputFile, file_sha256, raw_frames, raw_sound
from deployments.media.clip_files import ClipFile, open_clip
from deployments.media.costs import video_bytes
from deployments.media.source_video import frames_at, sound_of
from deployments.runtime.budgets import CODECS
from models.errors import Stopped


async def write_extension(request: ResolvedRequest, parts: Sequence[OutputFile], scratch: Path) -> OutputFile:
    """One frame is in memory at a time, however long the source is."""
    assert request.extension is not None
    size = request.clip_format.encoder_bytes(request.output_size, request.extension.frames)
    size += await asyncio.to_thread(video_bytes, request.extension.source)
    writer = _ExtensionWriter(request, request.extension, parts)
    try:
        return await CODECS.run(size, lambda: writer.write(scratch))
    finally:
        writer.stop.set()  # a cancelled request's thread would go on to the end of the source


class _ExtensionWriter:
    def __init__(self, request: ResolvedRequest, extension: Extension, parts: Sequence[OutputFile]) -> None:
        self._request, self._extension, self._parts = request, extension, parts
        self._fps, self.stop = request.spec.fps, threading.Event()

    def write(self, scratch: Path) -> OutputFile:
        request, first, start = self._request, self._parts[0], time.time()
        path = Path(tempfile.mkdtemp(dir=scratch), f"clip.{request.clip_format.name}")
        sound = self._extension.sound if request.clip_format.has_sound else None
        if made := raw_sound(first):
            (samples, rate), (source_rate, source_channels) = made, sound or (0, 0)
            sound = max(rate, source_rate), max(len(samples), source_channels)
        clip = open_clip(path, request.clip_format, request.output_size, self._fps, request.provenance, sound)
        with contextlib.closing(clip):
            with naming_the_field("video"):
                self._add_source(clip, with_sound=bool(sound))
            source_frames = clip.frames
            for part, frames in self._new_frames():
                self._add_part(clip, part, frames)
            clip.finish()
        report = self._report(source_frames, clip.frames, with_sound=bool(sound))
        report.add_span("mux", start)
        kept = np.concatenate([frames for _, frames in self._new_frames()]) if request.keep_frames else None
        return OutputFile(path, file_sha256(path), path.stat().st_size, first.step_dump, report, kept)

    def _add_source(self, clip: ClipFile, with_sound: bool) -> None:
        source, side = self._extension.source, max(self._request.output_size)
        with contextlib.closing(frames_at(source, self._fps, side)) as frames:
            for frame in frames:
                self._add_frame(clip, np.asarray(frame))
        for samples, rate in sound_of(source) if self._extension.sound and with_sound else ():
            clip.add_sound(samples, rate)
        clip.pad_sound(clip.frames)

    def _add_part(self, clip: ClipFile, part: OutputFile, frames: np.ndarray) -> None:
        for frame in frames:
            self._add_frame(clip, frame)
        if sound := raw_sound(part):
            (samples, rate), overlap = sound, self._extension.overlap
            start, end = (round(frame / self._fps * rate) for frame in (overlap, overlap + len(frames)))
            clip.add_sound(samples[:, start:end], rate)
        clip.pad_sound(clip.frames)

    def _add_frame(self, clip: ClipFile, frame: np.ndarray) -> None:
        if self.stop.is_set():
            raise Stopped
        clip.add_frames(np.ascontiguousarray(frame)[None])

    def _new_frames(self) -> Iterator[tuple[OutputFile, np.ndarray]]:
        spec, wanted = self._request.spec, self._extension.new_frames
        left, top, right, bottom = self._request.crop or (0, 0, spec.width, spec.height)
        for part in self._parts:
            frames = raw_frames(part, spec)[self._extension.overlap :][:wanted, top:bottom, left:right]
            wanted -= len(frames)
            yield part, frames

    def _report(self, source_frames: int, frames: int, with_sound: bool) -> Report:
        """The first generation's, with the times and warnings of all."""
        reports = [part.report for part in self._parts]
        effective = reports[0].effective | {
            "task": "extend",
            "num_frames": self._request.spec.num_frames,
            "frames": frames,
            "source_frames": source_frames,
            "overlap_frames": self._extension.overlap,
            "generations": len(reports),
            "audio": with_sound,
            "steps_run": sum(report.effective["steps_run"] for report in reports),
            "peak_memory_mb": max(report.effective["peak_memory_mb"] for report in reports),
        }
        return replace(
            reports[0],
            effective=effective,
            spans=[span for report in reports for span in report.spans],
            step_ms=[ms for report in reports for ms in report.step_ms],
            warnings=list(dict.fromkeys(text for report in reports for text in report.warnings)),
        )
