"""The bodies of `POST /v1/images/generations`, `/v1/images/edits` and `/v1/images/jobs`."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from deployments.generation.resolve import ImageFormat
from deployments.ingress.schemas.clips import MAX_REFERENCES
from deployments.ingress.schemas.media import Media
from deployments.ingress.schemas.openai import OpenAiFields, WebhookUrl
from deployments.settings.validation import otherwise
from models.errors import Refused

Format = Literal["png", "jpeg", "webp"]
DEFAULT_QUALITY = 95
_NOT_STREAMED = otherwise("images are sent whole, once they are finished")


class ImageFields(OpenAiFields):
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Format = "png"  # type: ignore[assignment]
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
        if self.crf is not None:
            raise Refused("crf is a clip's quality; an image's is output_compression", "crf")
        fields = super().clip_fields() | {"num_frames": 1, "audio": False}
        del fields["output_format"]
        return fields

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


class ImageJobFields(ImageFields):
    response_format: Annotated[None, otherwise("omit it, and download the job's content")] = None  # type: ignore[assignment]
    webhook_url: WebhookUrl | None = None


class ImageEditFields(ImageFields):
    images: list[Media] | None = Field(
        None, max_length=MAX_REFERENCES, description="In place of image: it, and then reference_images"
    )
    input_fidelity: Annotated[None, otherwise("omit it, and set strength to keep more of the picture")] = None

    @model_validator(mode="before")
    @classmethod
    def _several_pictures(cls, data: Any) -> Any:
        """`image` may be a list, which is the same as `images`."""
        if isinstance(data, dict) and isinstance(data.get("image"), list) and data.get("images") is None:
            return data | {"image": None, "images": data["image"]}
        return data

    def media(self) -> dict[str, Any]:
        fields = super().media()
        if pictures := self.model_dump(include={"images"}, exclude_none=True).get("images"):
            if "image" in fields:
                raise Refused("send image or images, not both", "images")
            fields["image"], *more = pictures
            if more:
                fields["reference_images"] = more + fields.get("reference_images", [])
        if "image" not in fields:
            raise Refused("image is required: it is the picture to edit", "image")
        return fields
