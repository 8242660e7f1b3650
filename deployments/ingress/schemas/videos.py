"""The fields of the routes that create a job."""

import contextlib
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from deployments.generation.defaults import frames_for, listed_defaults
from deployments.generation.tasks import EXTEND
from deployments.ingress.schemas.media import Media
from deployments.ingress.schemas.openai import OpenAiFields, WebhookUrl
from deployments.planning.served_models import ServedModel
from models.errors import Refused


def _number(value: Any) -> Any:
    """OpenAI sends `seconds` as a string."""
    with contextlib.suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


_Seconds = Annotated[float, Field(gt=0, le=3600), BeforeValidator(_number)]


class VideoFields(OpenAiFields):
    seconds: _Seconds | None = Field(None, description="Becomes the nearest valid num_frames")
    input_reference: Media | None = Field(None, description="The same as image")
    webhook_url: WebhookUrl | None = None

    def media(self) -> dict[str, Any]:
        fields = super().media()
        if self.input_reference is not None:
            if "image" in fields:
                raise Refused("send one picture, as input_reference or as image", "input_reference")
            fields["image"] = self.model_dump(include={"input_reference"}, exclude_none=True)[
                "input_reference"
            ]
        return fields

    def for_model(self, model: ServedModel) -> tuple[dict[str, Any], list[str]]:
        """The fields under the names of `/v1/clips`, with `seconds` turned into frames; and warnings."""
        fields = self.clip_fields()
        if self.seconds is None:
            return fields, []
        frames, warnings = frames_for(
            model, self.seconds, self.fps or listed_defaults(model)["fps"], self.num_frames
        )
        return fields | {"num_frames": frames}, warnings

    def edit_fields(self) -> dict[str, Any]:
        """Like `for_model`, but `seconds` stays, since the frame rate may be the source's."""
        return self.clip_fields() | ({"seconds": self.seconds} if self.seconds else {})


class ExtensionFields(VideoFields):
    seconds: _Seconds = Field(description="How much longer the video becomes")

    def edit_fields(self) -> dict[str, Any]:
        if "size" in (fields := self.clip_fields()):
            raise Refused(
                "an extension keeps its source's size; width and height set what the model works at, and "
                "output_width and output_height resize the whole",
                "size",
            )
        return fields | {EXTEND: self.seconds}
