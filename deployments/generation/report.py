"""The report in each response: the effective settings, the time in each stage, and warnings."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from math import floor
from pathlib import Path
from typing import Any

from deployments.generation.resolve import ResolvedRequest
from models.wire import Denoised, Span


@dataclass(frozen=True)
class BatchSpan(Span):
    """A stage's work for a whole batch."""

    items: int = 1


@dataclass
class Report:
    effective: dict[str, Any]
    spans: list[Span]
    step_ms: list[float]
    cache: list[str]
    warnings: list[str]
    # By seed, the files of the `best_of` candidates that lost. They are still in the scratch folder.
    runners_up: dict[int, Path] = field(default_factory=dict)

    @classmethod
    def of(
        cls, resolved: ResolvedRequest, run: Denoised, index: int, step_ms: list[float], frames: int
    ) -> "Report":
        """The report of item `index` of a batch."""
        spec, model = resolved.spec, resolved.model
        settings = {name: value for name, value in dataclasses.asdict(spec).items() if value is not None}
        del settings["conditions"]
        if spec.conditions:
            settings["inputs"] = [dataclasses.asdict(condition) for condition in spec.conditions]
        del settings["lora_files"]  # they hold paths; the denoiser reports the hashes
        width, height = resolved.output_size
        effective = {
            "guidance_scale": None,
            **resolved.fields,
            **settings,
            "scheduler": resolved.fields.get("scheduler")
            or spec.scheduler
            or next(iter(model.card.schedulers), None),
            "model": model.name,
            "priority": resolved.ticket.priority,
            "model_revision": resolved.fields.get("model_revision", model.family.checkpoint.revision),
            "width": width,
            "height": height,
            **({"generated_size": f"{spec.width}x{spec.height}"} if resolved.crop else {}),
            "frames": frames,
            **({} if resolved.image_format else _clip_format(resolved)),
            "noise_sha256": run.noise_sha256[index],
            **run.trace.effective,
            **run.notes[index].effective,
            "peak_memory_mb": max(run.trace.peak_memory_mb.values()),
            "peak_memory_mb_by_stage": run.trace.peak_memory_mb,
        }
        notes = run.notes[index]
        spans: list[Span] = [BatchSpan(s.stage, s.start, s.end, len(run.notes)) for s in run.trace.spans]
        return cls(effective, spans, step_ms, notes.cache, resolved.warnings + notes.warnings)

    def body(self, received: float) -> dict[str, Any]:
        end = min(time.time(), max(span.end for span in self.spans))
        timings = stage_ms(self.spans, received, max(received, end))
        return {
            "stage_ms": {**timings, "denoise_steps": [round(ms, 3) for ms in self.step_ms]},
            "effective": self.effective,
            "cache": self.cache,
            "warnings": self.warnings,
        }

    def add_span(self, stage: str, start: float) -> None:
        """Records a stage that began at `start` and ends now."""
        self.spans.append(Span(stage, start, time.time()))


def _clip_format(resolved: ResolvedRequest) -> dict[str, Any]:
    return {"output_format": resolved.clip_format.name, "crf": resolved.clip_format.effective_crf}


def stage_seconds(spans: Iterable[Span]) -> dict[str, float]:
    """The work that each stage did, however it overlapped. A batch's is divided among its items."""
    seconds: dict[str, float] = defaultdict(float)
    for span in spans:
        if span.stage != "queue":
            items = span.items if isinstance(span, BatchSpan) else 1
            seconds[span.stage] += max(0, span.end - span.start) / items
    return dict(seconds)


def stage_ms(spans: Iterable[Span], start: float, end: float) -> dict[str, float]:
    """Divides the time from `start` to `end` among the stages.

    Stages that overlap share that time equally. Time outside every stage counts as `queue`.
    Spans are clipped to the interval, so the parts add up even if another node's clock is off.
    """
    edges = [(start, 0, "queue"), (end, 0, "queue")]
    seconds = {"queue": 0.0}
    for span in sorted(spans, key=lambda span: span.start):
        seconds.setdefault(span.stage, 0.0)
        edges += [
            (min(max(t, start), end), step, span.stage) for t, step in ((span.start, 1), (span.end, -1))
        ]
    running: dict[str, int] = defaultdict(int)
    for (moment, step, stage), (following, _, _) in pairwise(sorted(edges)):
        running[stage] += step
        active = [name for name, count in running.items() if count > 0] or ["queue"]
        for name in active:
            seconds[name] += (following - moment) / len(active)
    return {name: floor(total * 1e6) / 1000 for name, total in seconds.items()}
