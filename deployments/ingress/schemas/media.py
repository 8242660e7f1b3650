"""How a request gives a picture or a video: as base64, as a data URL, or as one of the caller's results."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag


class ResultId(BaseModel):
    """A stored image, clip or job. For a job, `variant` and `index` choose as they do in a download."""

    model_config = ConfigDict(extra="forbid", strict=True)
    UNSUPPORTED: ClassVar[dict[str, str]] = {"file_id": "upload the file itself, or send a result's id"}

    id: str = Field(max_length=100)
    variant: Literal["video", "last_frame", "input"] | None = None
    index: int | None = Field(None, ge=0, le=1000)


def _usual_form(value: Any) -> Any:
    """OpenAI's clients send a data URL as {"image_url": ...}. An id alone is too short to be a file."""
    if isinstance(value, str) and re.fullmatch("(video|clip)_[0-9a-f]{40}", value):
        return {"id": value}
    return value["image_url"] if isinstance(value, dict) and value.keys() == {"image_url"} else value


def _kind(value: Any) -> str:
    """So that an error speaks of the form that was meant. These tags are left out of its field's name."""
    return "[id]" if isinstance(value, dict | ResultId) else "[file]"


Media = Annotated[
    Annotated[str, Tag("[file]")] | Annotated[ResultId, Tag("[id]")],
    Discriminator(_kind),
    BeforeValidator(_usual_form),
]


class Keyframe(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    image: Media
    frame: int = Field(ge=0, le=2**31, description="From 0")
    strength: float = Field(1.0, gt=0, le=1)
