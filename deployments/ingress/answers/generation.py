"""Clips, images and jobs."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from deployments.generation.progress import Phase
from deployments.media.clip_formats import ClipFormatName
from deployments.scheduling.ticket import Priority


class StageTimes(BaseModel):
    """Milliseconds by stage."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]

    queue: float
    denoise_steps: list[float]


class Candidate(BaseModel):
    seed: int
    score: float


class Effective(BaseModel):
    """Every setting as it ran. The request's other fields and the family's own settings are here too."""

    model_config = ConfigDict(extra="allow")

    model: str
    model_revision: str | None
    prompt: str
    width: int = Field(description="Of the file")
    height: int = Field(description="Of the file")
    generated_size: str | None = Field(None, description="What the model made, if size was off its grid")
    frames: int
    fps: float
    steps: int
    guidance_scale: float | None
    scheduler: str | None
    seed: int
    noise_seed: int
    noise_sha256: str | None
    priority: Priority | None = Field(None, description="Missing from jobs that release 0.1 completed")
    peak_memory_mb: float
    candidates: list[Candidate] | None = Field(None, description="Those of best_of")


class Report(BaseModel):
    stage_ms: StageTimes
    effective: Effective
    cache: list[str]
    warnings: list[str]


class _VideoFile(Report):
    video_url: str
    video_sha256: str
    video_bytes: int


class Clip(_VideoFile):
    id: str
    format: ClipFormatName
    video_path: str | None = None
    video_b64: str | None = Field(None, description="In place of video_path, if the config has answer: b64")


class Image(BaseModel):
    seed: int
    noise_seed: int
    noise_sha256: str | None
    sha256: str
    b64_json: str | None = None
    url: str | None = None
    id: str | None = None
    revised_prompt: str | None = None


class Images(Report):
    created: int
    data: list[Image]
    output_format: Literal["png", "jpeg", "webp"]
    size: str


class Validation(BaseModel):
    """The answer of a `validate` route for a request that would be accepted."""

    warnings: list[str]


class InputPreview(BaseModel):
    width: int
    height: int
    fps: float | None = Field(description="Null for a picture")
    frames: int
    preview: str = Field(description="A data URL, at most 1,024 pixels a side")


class VideoClip(_VideoFile):
    index: int


class VideoError(BaseModel):
    code: str
    message: str


class Video(BaseModel):
    """A job. Once it is completed, the optional fields repeat those of its first clip."""

    id: str
    object: Literal["video"]
    model: str
    status: Literal["queued", "in_progress", "completed", "failed", "deleted"]
    progress: int
    created_at: int
    completed_at: int | None
    expires_at: int | None
    prompt: str
    size: str
    seconds: str
    remixed_from_video_id: str | None
    format: ClipFormatName | Literal["png", "jpeg"]
    kind: Literal["clip", "image"]
    route: str = Field(description="Send `settings` and `inputs` there to make it again")
    settings: dict[str, Any]
    inputs: dict[str, Any] = Field(description="Its media fields, in a form that another request can send")
    error: VideoError | None
    n: int
    seed: int
    priority: Priority
    metadata: dict[str, Any] | None
    request_id: str
    stage: Literal["queue", "denoise", "vae_decode"] | None
    phase: Phase | None = Field(description="What it is doing or waiting for; null once it ends")
    revised_prompt: str | None = Field(description="What enhance_prompt made of the first clip's prompt")
    scores: list[Candidate] = Field(description="The best_of candidates that have been judged")
    resumed_from_step: int | None = Field(description="Where it went on after its latest interruption")
    step: int
    steps: int
    waiting_for: str | None
    queue_position: int | None = Field(
        description="From 1 while it waits, 0 while it runs, and null once it ends"
    )
    eta_s: float | None = Field(description="Null until the model has taken a step")
    warnings: list[str]
    clips: list[VideoClip]
    signed_url: str | None = Field(description="Once completed. It expires, and needs no API key")
    signed_urls: list[str] = Field(description="One for each of clips")
    video_url: str | None = None
    video_sha256: str | None = None
    video_bytes: int | None = None
    stage_ms: StageTimes | None = None
    effective: Effective | None = None
    cache: list[str] | None = None


class VideoEvent(Video):
    index: int | None = Field(description="The clip that the preview shows")
    preview: str | None = Field(description="A JPEG data URL")


class VideoList(BaseModel):
    object: Literal["list"]
    data: list[Video]
    first_id: str | None
    last_id: str | None
    has_more: bool


class VideoDeleted(BaseModel):
    id: str
    object: Literal["video.deleted"]
    deleted: Literal[True]
