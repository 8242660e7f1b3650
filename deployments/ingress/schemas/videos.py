"""The fields of `POST /v1/videos`."""

import contextlib
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from deployments.generation.defaults import listed_defaults
from deployments.ingress.schemas.openai import OpenAiFields
from deployments.planning.served_models import ServedModel
from models.errors import Refused


def _number(value: Any) -> Any:
    """OpenAI sends `seconds` as a string."""
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


class Reference(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    UNSUPPORTED: ClassVar[dict[str, str]] = {"file_id": "upload the picture itself as input_reference"}

    image_url: str = Field(description="A data URL, or base64")


def _reference(value: Any) -> Any:
    return {"image_url": value} if isinstance(value, str) else value


class VideoFields(OpenAiFields):
    seconds: Annotated[float | None, Field(gt=0, le=3600), BeforeValidator(_number)] = Field(
        None, description="Becomes the nearest valid num_frames"
    )
    input_reference: Annotated[Reference | None, BeforeValidator(_reference)] = Field(
        None, description="The first frame. In a form, a file"
    )
    webhook_url: str | None = Field(
        None, min_length=1, max_length=2000, description="Gets a signed POST when the job completes or fails"
    )

    def for_model(self, model: ServedModel) -> tuple[dict[str, Any], list[str]]:
        """The fields under the names of `/v1/clips`, with `seconds` turned into frames; and warnings."""
        fields = self.clip_fields()
        if self.seconds is None:
            return fields, []
        fps = self.fps or listed_defaults(model)["fps"]
        valid, wanted = model.card.grid.num_frames, self.seconds * fps
        frames = valid.neighbours(wanted)[0]
        if len(valid.values) == 1 and frames > 1 and abs(wanted - frames) > valid.step:
            raise Refused(f"seconds must be {frames / fps:.3g}, the only length of {model.name}", "seconds")
        if wanted - frames > valid.step:
            raise Refused(f"seconds must be at most {frames / fps:.3g} at {fps:g} fps", "seconds")
        if fields.setdefault("num_frames", frames) != frames:
            message = f"num_frames is {self.num_frames} but seconds says {frames}; send one of them"
            raise Refused(message, "seconds")
        far = frames - wanted > valid.step
        return fields, [f"the shortest clip of {model.name} is {frames / fps:.3g} seconds"] if far else []
