"""The body of `POST /v1/images/generations`."""

from typing import Any, Literal

from pydantic import Field

from deployments.generation.resolve import ImageFormat
from deployments.ingress.schemas.openai import OpenAiFields
from models.errors import Refused

Format = Literal["png", "jpeg", "webp"]
DEFAULT_QUALITY = 95


class ImageFields(OpenAiFields):
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Format = "png"
    output_compression: int | None = Field(None, ge=0, le=100, description="The quality of jpeg and webp")
    # These OpenAI fields are accepted only with the values that describe what the service does anyway.
    quality: Literal["auto", "standard"] | None = None
    background: Literal["auto", "opaque"] | None = None
    stream: Literal[False] | None = None

    def clip_fields(self) -> dict[str, Any]:
        """An image is generated as a silent clip of one frame."""
        if self.num_frames not in (None, 1):
            raise Refused("an image has one frame; omit num_frames, or use /v1/videos", "num_frames")
        if self.audio or self.fps:
            param = "audio" if self.audio else "fps"
            raise Refused("an image has no sound or frame rate; omit audio and fps", param)
        return super().clip_fields() | {"num_frames": 1, "audio": False}

    def image_format(self) -> ImageFormat:
        if self.output_compression is None:
            return ImageFormat(self.output_format, DEFAULT_QUALITY)
        if self.output_format == "png":
            raise Refused("output_compression needs output_format jpeg or webp", "output_compression")
        return ImageFormat(self.output_format, self.output_compression)
