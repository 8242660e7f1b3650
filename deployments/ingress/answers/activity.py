"""`/v1/activity`."""

from typing import Literal

from pydantic import BaseModel, Field

from deployments.generation.progress import Phase
from deployments.ingress.answers.service import StageState


class StageLoad(StageState):
    deployment: str
    model: str
    stage: Literal["text_encoder", "denoiser", "vae_decoder", "vlm"]
    running: int = Field(description="Clips and images of all tenants")
    waiting: int
    device: Literal["cpu", "cuda"]
    peak_memory_mb: float | None = Field(description="In the latest run: the GPU's, or else the process's")
    budget_mb: float | None = Field(description="What the memory plan allows it on its device")


class Span(BaseModel):
    seed: int
    phase: Phase
    start: float
    end: float | None = Field(description="Null while it lasts")


class RequestTimeline(BaseModel):
    job: str | None
    model: str
    kind: Literal["clip", "image"]
    spans: list[Span]


class ServiceActivity(BaseModel):
    now: float = Field(description="By the clock of the spans, in seconds since the epoch")
    stages: list[StageLoad]
    requests: list[RequestTimeline] = Field(description="The caller's own, oldest first")
