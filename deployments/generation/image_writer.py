"""Generates images: clips of one frame, batched and saved as picture files."""

import asyncio
import hashlib
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from deployments.generation.batching import Batcher
from deployments.generation.clip_writer import OutputFile, save_dump, step_tensors
from deployments.generation.report import Report
from deployments.generation.resolve import ResolvedRequest
from deployments.generation.retries import with_retries
from deployments.generation.stage_runner import StageRunner
from models.wire import Frames, Sound, Step


@dataclass(frozen=True)
class _Still:
    pixels: np.ndarray
    steps: dict[str, np.ndarray]
    report: Report


class Stills:
    def __init__(self, chains: Mapping[str, StageRunner]) -> None:
        self._batchers = {
            name: Batcher(partial(_run, chain), partial(_lanes, chain), chain.model.card.max_batch)
            for name, chain in chains.items()
        }

    async def image(
        self, resolved: ResolvedRequest, scratch: Path, output_format: str, quality: int
    ) -> OutputFile:
        still = await self._batchers[resolved.model.name].submit(resolved)
        start = time.time()
        clip = await asyncio.to_thread(_save, still, resolved.output_size, scratch, output_format, quality)
        clip.report.add_span("image_save", start)
        return clip


def _lanes(chain: StageRunner) -> int:
    return chain.denoisers + 1  # the extra batch is in the other stages


async def _run(chain: StageRunner, requests: Sequence[ResolvedRequest]) -> list[_Still]:
    async def attempt() -> list[_Still]:
        events: list[Step | Sound | Frames] = []

        async def listen(event: Step | Sound | Frames) -> None:
            events.append(event)

        run = await chain.run([o.spec for o in requests], [o.picture for o in requests if o.picture], listen)
        run.trace.effective["batch_size"] = len(requests)
        steps = [event for event in events if isinstance(event, Step)]
        pixels = next(event.pixels for event in events if isinstance(event, Frames))
        dump = step_tensors(steps)
        return [
            _Still(
                pixels[index, 0],
                {name: latents[index : index + 1] for name, latents in dump.items()},
                Report.of(resolved, run, index, [step.ms for step in steps], frames=1),
            )
            for index, resolved in enumerate(requests)
        ]

    return await with_retries(attempt, can_shrink=len(requests) > 1)


def _save(
    still: _Still, size: tuple[int, int], scratch: Path, output_format: str, quality: int
) -> OutputFile:
    path = Path(tempfile.mkdtemp(dir=scratch), f"image.{output_format}")
    picture = Image.fromarray(still.pixels).resize(size, Image.Resampling.LANCZOS)
    picture.save(path, quality=quality, compress_level=1)  # each format reads its own option
    data = path.read_bytes()
    clip = OutputFile(path, hashlib.sha256(data).hexdigest(), len(data), None, still.report)
    if not still.steps:
        return clip
    save_dump(still.steps, path.with_suffix(".safetensors"))
    return replace(clip, steps=path.with_suffix(".safetensors"))
