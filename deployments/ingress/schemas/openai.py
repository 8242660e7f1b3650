"""What the OpenAI image and video routes add to a clip's fields: aliases, and `n`."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from deployments.generation.defaults import draw_seed
from deployments.generation.exact_size import parse_size
from deployments.ingress.schemas.clips import MAX_STEPS, ClipFields
from models.errors import Refused
from models.spec import MAX_SEED

MAX_N = 16
WebhookUrl = Annotated[
    str,
    Field(min_length=1, max_length=2000, description="Gets a signed POST when the job completes or fails"),
]


class OpenAiFields(ClipFields):
    size: str | None = Field(None, max_length=20, description="WIDTHxHEIGHT, on the grid or off it; or auto")
    seed: int | None = Field(None, ge=-1, le=MAX_SEED, description="-1 draws one")
    n: int | None = Field(None, ge=1, le=MAX_N)
    num_outputs_per_prompt: int | None = Field(None, ge=1, le=MAX_N, description="The same as n")
    num_inference_steps: int | None = Field(None, ge=1, le=MAX_STEPS, description="The same as steps")
    store: bool | None = Field(None, description="Keeps an image, and gives it an id. A job is always kept")
    # Accepted for OpenAI clients. These cannot change the result.
    user: str | None = Field(None, max_length=1000)
    safety_identifier: str | None = Field(None, max_length=1000)
    metadata: dict[str, Any] | None = Field(None, max_length=64)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """Clients send null for every option that they know of, including those that we lack."""
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    def count(self) -> int:
        return _agree("n", self.n, "num_outputs_per_prompt", self.num_outputs_per_prompt) or 1

    def clip_fields(self) -> dict[str, Any]:
        """The fields that were sent, under the names of `/v1/clips`, and `size`."""
        fields = self.model_dump(include=set(ClipFields.model_fields), exclude_none=True) | {
            "steps": _agree("steps", self.steps, "num_inference_steps", self.num_inference_steps),
            "seed": draw_seed() if self.seed == -1 else self.seed,
            **self._size_fields(),
        }
        return {name: value for name, value in fields.items() if value is not None}

    def _size_fields(self) -> dict[str, Any]:
        if self.size is None or self.size == "auto":
            return {}
        width, height = parse_size(self.size)
        if (self.width, self.height, self.resolution) == (None, None, None):
            return {"size": f"{width}x{height}"}
        return {  # beside one of the strict fields, `size` is strict too
            "width": _agree("width", self.width, "size", width),
            "height": _agree("height", self.height, "size", height),
        }


def _agree(name: str, value: int | None, other_name: str, other: int | None) -> int | None:
    if value is not None and other is not None and value != other:
        raise Refused(f"{name} is {value} but {other_name} says {other}; send one of them", name)
    return other if value is None else value
