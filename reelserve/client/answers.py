"""The client's types: a request's fields, an output with its report, and a job."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypedDict

from reelserve.files import write_whole


class Fields(TypedDict, total=False):
    """The fields of a generation request. An omitted one takes the model's recommended value."""

    model: str
    task: Literal["t2v", "i2v"]
    negative_prompt: str
    image: bytes | Path | str  # a file's bytes, its Path, or text in base64
    width: int
    height: int
    num_frames: int
    fps: float
    steps: int
    timesteps: list[float]
    sigmas: list[float]
    guidance_scale: float
    guidance_scale_2: float
    true_cfg_scale: float
    audio_guidance_scale: float
    flow_shift: float
    scheduler: str
    seed: int
    noise_seed: int
    audio: bool
    output_width: int
    output_height: int
    lora: dict[str, float]
    acceleration: Literal["exact", "fast", "fastest"]
    enhance_prompt: bool
    best_of: int
    priority: Literal["low", "normal", "high"]
    step_dump: bool
    model_revision: str
    dtype: str
    quant: str
    boundary_ratio: float


@dataclass(frozen=True)
class Report:
    """What ran, and how long each stage took."""

    effective: dict[str, Any]
    stage_ms: dict[str, Any]
    cache: list[str]
    warnings: list[str]

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> Self:
        return cls(body["effective"], body["stage_ms"], body["cache"], body.get("warnings", []))


@dataclass(frozen=True)
class Output:
    """A clip's or an image's file."""

    data: bytes = field(repr=False)
    report: Report
    # Where the service keeps the step dump, if the request asked for one.
    step_dump_route: str | None = field(default=None, kw_only=True, repr=False, compare=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the file atomically, and returns its path."""
        return write_whole(Path(path), self.data)


@dataclass(frozen=True)
class Job:
    id: str
    status: str  # "queued", "in_progress", "completed", "failed" or "deleted"
    progress: int  # 0 to 100
    stage: str | None
    step: int
    steps: int
    error: str | None
    clips: list[dict[str, Any]] = field(repr=False)  # each clip's URL and report, once completed
    waiting_for: str | None = None  # why it cannot run now
    priority: str = "normal"
    signed_url: str | None = None  # once completed: a path that needs no API key, and expires
    signed_urls: list[str] = field(default_factory=list, repr=False)  # one for each clip
    queue_position: int | None = None  # from 1 while it waits, and 0 while it runs
    eta_s: float | None = None

    @property
    def finished(self) -> bool:
        return self.status not in ("queued", "in_progress")

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> Self:
        state = {name: body[name] for name in ("id", "status", "progress", "stage", "step", "steps", "clips")}
        optional = ("priority", "signed_url", "signed_urls", "queue_position", "eta_s")
        state |= {name: body[name] for name in optional if name in body}
        return cls(**state, waiting_for=body.get("waiting_for"), error=(body["error"] or {}).get("message"))
