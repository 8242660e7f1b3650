"""`/v1/usage`."""

from typing import Literal

from pydantic import BaseModel, Field


class DayUsage(BaseModel):
    """One model's requests that arrived on one day."""

    day: str = Field(description="YYYY-MM-DD, in UTC")
    model: str
    requests: int = 0
    requests_by_kind: dict[str, int] = Field(default={}, description="Of clips, images, jobs and chat")
    stage_seconds: dict[str, float] = Field(default={}, description="Time in a queue is not counted")


class Usage(BaseModel):
    object: Literal["list"]
    tenant: str | None = Field(description="Null for a plain key")
    data: list[DayUsage]
