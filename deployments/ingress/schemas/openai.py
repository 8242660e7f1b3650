"""What the OpenAI image and video routes add to a clip's fields: aliases, and `n`."""

from typing import Any

from pydantic import BaseModel, Field, model_validator

from deployments.ingress.schemas.clips import MAX_STEPS, ClipFields
from models.errors import Refused

MAX_N = 16


class OpenAiFields(ClipFields):
    size: str | None = Field(None, max_length=20, description="WIDTHxHEIGHT, or auto")
    n: int | None = Field(None, ge=1, le=MAX_N)
    num_outputs_per_prompt: int | None = Field(None, ge=1, le=MAX_N, description="The same as n")
    num_inference_steps: int | None = Field(None, ge=1, le=MAX_STEPS, description="The same as steps")
    # Accepted for OpenAI clients. These cannot change the result.
    user: str | None = Field(None, max_length=1000)
    safety_identifier: str | None = Field(None, max_length=1000)
    store: bool | None = None
    metadata: dict[str, Any] | None = Field(None, max_length=64)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """Clients send null for every option that they know of, including those that we lack."""
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    def count(self) -> int:
        return _agree("n", self.n, "num_outputs_per_prompt", self.num_outputs_per_prompt) or 1

    def clip_fields(self) -> dict[str, Any]:
        """The fields that were sent, under the names of `/v1/clips`."""
        width, height = self._size()
        fields = self.model_dump(include=set(ClipFields.model_fields)) | {
            "steps": _agree("steps", self.steps, "num_inference_steps", self.num_inference_steps),
            "width": _agree("width", self.width, "size", width),
            "height": _agree("height", self.height, "size", height),
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _size(self) -> tuple[int, int] | tuple[None, None]:
        if self.size in (None, "auto"):
            return None, None
        width, _, height = str(self.size).lower().partition("x")
        if not (width.isdecimal() and height.isdecimal()):
            raise Refused(f"size must be WIDTHxHEIGHT, such as 1024x1024, or auto; not {self.size!r}", "size")
        return int(width), int(height)


class Validation(BaseModel):
    """The answer of a `validate` route for a request that would be accepted."""

    warnings: list[str]


def _agree(name: str, value: int | None, other_name: str, other: int | None) -> int | None:
    if value is not None and other is not None and value != other:
        raise Refused(f"{name} is {value} but {other_name} says {other}; send one of them", name)
    return other if value is None else value
