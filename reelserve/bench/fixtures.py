"""The fixture file: one request a line, in JSON."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from deployments.settings.validation import explain
from reelserve.files import BadInput, read_lines
from reelserve.media_fields import MEDIA_FIELDS

EXAMPLE = Path(__file__).with_name("demo.jsonl")
MAX_FIXTURES = 10_000
PINS = ("model", "model_revision", "dtype", "quant")
# The benchmark sets these itself, under one spelling or another.
_NOT_SETTINGS = {
    *PINS,
    *("seed", "noise_seed", "n", "num_outputs_per_prompt", "size", "seconds", "num_inference_steps"),
    *("response_format", "stream"),
}


def _whole(value: Any) -> Any:
    """Data frames write 64 as 64.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Count = Annotated[int, Field(ge=1, le=2**16), BeforeValidator(_whole)]
Name = Annotated[
    str, Field(min_length=1, max_length=200), BeforeValidator(lambda v: str(v) if type(v) is int else v)
]


class Fixture(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, frozen=True)

    id: Name
    prompt: str
    width: Count
    height: Count
    steps: Count
    guidance_scale: float | None  # null for a model that has none
    settings: Annotated[dict[str, Any], BeforeValidator(lambda v: {} if v is None else v)] = Field({})
    task: Literal["t2v", "i2v", "flf2v", "keyframes", "v2v", "control"] | None = None
    num_frames: Count | None = None
    fps: float | None = Field(None, gt=0)

    @field_validator("prompt")
    @classmethod
    def _not_blank(cls, prompt: str) -> str:
        if not prompt.strip():
            raise ValueError("it is blank")
        return prompt

    @field_validator("settings")
    @classmethod
    def _not_ours(cls, settings: dict[str, Any]) -> dict[str, Any]:
        for key in settings:
            if key in cls.model_fields:
                raise ValueError(f"{key} belongs beside settings, not in it")
            if key in _NOT_SETTINGS:
                raise ValueError(f"{key} is set by the benchmark and its options")
        return {key: _whole(value) for key, value in settings.items() if value is not None}

    @property
    def is_clip(self) -> bool:
        return any(value is not None for value in (self.task, self.num_frames, self.fps))

    @property
    def lossy(self) -> bool:
        return self.settings.get("acceleration", "exact") != "exact"

    @property
    def fields(self) -> dict[str, Any]:
        """The fields under the names of `/v1/clips`."""
        return self.model_dump(exclude={"id", "settings"}, exclude_none=True) | self.settings

    @property
    def shape(self) -> str:
        """A key that is equal for fixtures which can share one warm-up."""
        content = ("prompt", "negative_prompt", *MEDIA_FIELDS)
        return json.dumps({k: k in content or v for k, v in self.fields.items()}, sort_keys=True)


def read_fixtures(path: Path) -> list[Fixture]:
    lines = read_lines(path)
    if not 0 < len(lines) <= MAX_FIXTURES:
        raise BadInput(f"{path} has {len(lines)} fixtures; valid: 1 to {MAX_FIXTURES}")
    fixtures, first_line = [], dict[str, int]()
    for number, line in lines:
        try:
            fixture = _parse(line)
            if (earlier := first_line.setdefault(fixture.id, number)) != number:
                raise ValueError(f"the id {fixture.id!r} is that of line {earlier} too")
        except ValueError as error:
            raise BadInput(f"{path}, line {number}: {error}") from None
        fixtures.append(fixture)
    return fixtures


def _parse(line: str) -> Fixture:
    form = "each line must be one whole JSON object"
    try:
        content = json.loads(line, object_pairs_hook=_without_repeats, parse_constant=_no_constant)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.lower()} at column {error.colno}; {form}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(content, dict):
        raise ValueError(form)
    try:
        fixture = Fixture.model_validate(content)
    except ValidationError as error:
        raise ValueError(explain(error, Fixture, "key")) from None
    if fixture.is_clip and fixture.settings.get("output_format", "mp4") != "mp4":
        raise ValueError("the benchmark checks clips only as mp4; omit output_format")
    return fixture


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"the key {key[:60]} is given twice")
        content[key] = value
    return content


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON; use a number or null")
