"""The body of `POST /v1/images/generations`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from deployments.generation.resolve import ImageFormat
from deployments.ingress.schemas.openai import OpenAiFields
from deployments.settings.validation import otherwise
from models.errors import Refused

Format = Literal["png", "jpeg", "webp"]
DEFAULT_QUALITY = 95
_NOT_STREAMED = otherwise("images are sent whole, once they are finished")


class ImageFields(OpenAiFields):
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Format = "png"
    output_compression: int | None = Field(None, ge=0, le=100, description="The quality of jpeg and webp")
    # These OpenAI fields are accepted only with the values that describe what the service does anyway.
    quality: Annotated[
        Literal["auto", "standard"] | None, otherwise("send auto or standard, and set steps for more detail")
    ] = None
    background: Annotated[Literal["auto", "opaque"] | None, otherwise("images are always opaque")] = None
    moderation: Annotated[Literal["auto"] | None, otherwise("a request cannot set it, so send auto")] = None
    stream: Annotated[Literal[False] | None, _NOT_STREAMED] = None
    partial_images: Annotated[Literal[0] | None, _NOT_STREAMED] = None

    def clip_fields(self) -> dict[str, Any]:
        """An image is generated as a silent clip of one frame."""
        if self.num_frames not in (None, 1):
            raise Refused("an image has one frame; omit num_frames, or use /v1/videos", "num_frames")
        if self.audio or self.fps:
            param = "audio" if self.audio else "fps"
            raise Refused("an image has no sound or frame rate; omit audio and fps", param)
        return super().clip_fields() | {"num_frames": 1, "audio": False}

    def wants_url(self) -> bool:
        """Clients written for DALL-E, such as LangChain's, read `url` without asking for it."""
        if "response_format" in self.model_fields_set:
            return self.response_format == "url"
        return (self.model or "").startswith("dall-e")

    def image_format(self) -> ImageFormat:
        if self.output_compression is None:
            return ImageFormat(self.output_format, DEFAULT_QUALITY)
        if self.output_format == "png":
            raise Refused("output_compression needs output_format jpeg or webp", "output_compression")
        return ImageFormat(self.output_format, self.output_compression)
