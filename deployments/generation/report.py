"""What an answer says about the run behind it."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

from deployments.generation.resolve import ResolvedRequest
from deployments.generation.timeline import stage_ms
from models.wire import Denoised, Span


@dataclass
class Report:
    effective: dict[str, Any]
    spans: list[Span]
    step_ms: list[float]
    cache: list[str]
    warnings: list[str]

    @classmethod
    def of(
        cls, resolved: ResolvedRequest, run: Denoised, index: int, step_ms: list[float], frames: int
    ) -> "Report":
        """For item `index` of a batch."""
        spec, model = resolved.spec, resolved.model
        settings = {name: value for name, value in dataclasses.asdict(spec).items() if value is not None}
        width, height = resolved.output_size
        effective = {
            "guidance_scale": None,
            **resolved.fields,
            **settings,
            "scheduler": resolved.fields.get("scheduler")
            or spec.scheduler
            or next(iter(model.card.schedulers), None),
            "model": model.name,
            "model_revision": resolved.fields.get("model_revision", model.family.checkpoint.revision),
            "width": width,
            "height": height,
            "frames": frames,
            "noise_sha256": run.noise_sha256[index],
            **run.trace.effective,
            "peak_memory_mb": max(run.trace.peak_memory_mb.values()),
            "peak_memory_mb_by_stage": run.trace.peak_memory_mb,
        }
        notes = run.notes[index]
        return cls(effective, list(run.trace.spans), step_ms, notes.cache, resolved.warnings + notes.warnings)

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
        """For a stage that ends now."""
        self.spans.append(Span(stage, start, time.time()))
