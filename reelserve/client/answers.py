"""The client's types: an output with its report, and a job."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from reelserve.files import BadInput, write_whole

# The parts of a job that an older service does not send.
_OPTIONAL = (
    *("priority", "signed_url", "signed_urls", "queue_position", "eta_s"),
    *("format", "inputs", "remixed_from_video_id", "kind"),
)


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
    format: str = field(default="mp4", kw_only=True)  # or "webm", "gif", "webp", "png" or "jpeg"
    is_clip: bool = field(default=True, kw_only=True)  # a WebP may be a clip or a still image
    # The service's name for it, if it keeps a copy; and for a job's clip, which one it is.
    id: str | None = field(default=None, kw_only=True, compare=False)
    index: int = field(default=0, kw_only=True, repr=False, compare=False)
    # Where the service keeps the step dump, if the request asked for one.
    step_dump_route: str | None = field(default=None, kw_only=True, repr=False, compare=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the file atomically, and returns its path."""
        return write_whole(Path(path), self.data)

    def last_frame(self) -> "Output":
        """A clip's last frame, as the PNG that the service gives for a job. It has the clip's report."""
        from deployments.media.provenance import Provenance
        from deployments.media.thumbnails import last_frame

        if not self.is_clip:
            raise BadInput("this result is a still image, so it has no last frame; use it as it is")
        tags = Provenance(self.report.effective["model"])
        picture = last_frame(io.BytesIO(self.data), self.format, tags)  # type: ignore[arg-type]
        return Output(picture, self.report, format="png", is_clip=False)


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
    format: str = "mp4"
    # Its media fields, as ids. Passed to another call, they use the same files without an upload.
    inputs: dict[str, Any] = field(default_factory=dict, repr=False)
    remixed_from_video_id: str | None = None  # the job that this one is an edit of
    kind: str = "clip"  # or "image"

    @property
    def finished(self) -> bool:
        return self.status not in ("queued", "in_progress")

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> Self:
        state = {name: body[name] for name in ("id", "status", "progress", "stage", "step", "steps", "clips")}
        state |= {name: body[name] for name in _OPTIONAL if name in body}
        return cls(**state, waiting_for=body.get("waiting_for"), error=(body["error"] or {}).get("message"))
