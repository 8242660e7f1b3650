"""Errors, `/health` and `/v1/models`."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from models.spec.grid import Grid


class PlainError(BaseModel):
    error: str


class ErrorDetail(BaseModel):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str | None


class OpenAiError(BaseModel):
    error: ErrorDetail


class StageState(BaseModel):
    status: Literal["ok", "idle", "loading", "failed"]
    replicas: int
    error: str | None = None


class ModelChoice(BaseModel):
    name: str
    reason: str | None = Field(description="What auto chose, and why")


class JobsState(BaseModel):
    status: Literal["ok", "failed"]
    error: str | None = None


class Health(BaseModel):
    status: Literal["ok", "loading", "failed"]
    error: str | None = None
    stages: dict[str, StageState]
    models: list[ModelChoice]
    vlms: list[ModelChoice]
    jobs: JobsState
    max_queue: int
    api_keys: bool
    dashboard: str | None
    warning: str | None = None


class TaskInputs(BaseModel):
    """The media fields of one task. With `takes` but no `needs`, a request must have one of them."""

    needs: list[str]
    takes: list[str]
    strength: float | None  # the default, if the task has that field
    max_references: int
    overlap: int
    stretches: bool  # false if the model keeps a picture's proportions even with `fit: stretch`
    defaults: dict[str, Any]


class Model(BaseModel):
    """A vision-language model lacks the optional fields."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    family: str
    revision: str | None
    dtype: str
    reason: str | None
    tasks: list[str]
    grid: Grid | None
    defaults: dict[str, Any]
    limits: dict[str, float | None]
    inputs: dict[str, TaskInputs] | None = None
    quant: str | None = None
    components: dict[str, str] | None = None
    audio: bool | None = None
    resolutions: dict[str, list[int]] | None = None
    settings: list[str] | None = None
    schedulers: list[str] | None = None
    accelerations: list[str] | None = None
    pausable: bool | None = None
    examples: list[str] | None = None
    loras: list[str] | None = None
    merged_loras: dict[str, float] | None = None


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[Model]
