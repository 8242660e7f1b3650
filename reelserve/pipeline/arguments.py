"""Turns `Pipeline`'s Python arguments into a config and a request, with the service's own validation."""

import io
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from PIL import ExifTags, Image
from pydantic import BaseModel, ValidationError

from deployments.generation.defaults import listed_defaults
from deployments.generation.resolve import ImageFormat
from deployments.ingress.body import refusal
from deployments.ingress.schemas.clips import ClipFields
from deployments.ingress.schemas.images import ImageFields
from deployments.ingress.schemas.videos import VideoFields
from deployments.ingress.uploads import MAX_BODY_BYTES
from deployments.media.inline import decode_inline
from deployments.planning.served_models import ServedModel
from deployments.settings.model import ModelSettings
from deployments.settings.service import Settings, read_settings
from deployments.settings.validation import explain, unknown_name
from models.errors import Refused, SetupError
from reelserve.files import read_bytes

Schema = TypeVar("Schema", bound=BaseModel)

OUTPUT_FORMATS = ("mp4", "png", "jpeg", "webp")
_SHARED_FIELDS = (*ClipFields.model_fields, "size", "num_inference_steps", "output_format")
_CLIP_FIELDS, _IMAGE_FIELDS = (*_SHARED_FIELDS, "seconds"), (*_SHARED_FIELDS, "output_compression")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


@dataclass(frozen=True)
class Request:
    fields: dict[str, Any]  # for `GenerationService.resolve`
    image_format: ImageFormat | None  # None makes an MP4
    warnings: list[str]
    clips: int  # how many are denoised; `best_of` makes several


def service_settings(model_keys: Mapping[str, Any], vlm: object) -> Settings:
    model = json.loads(_to_json(model_keys))
    try:
        ModelSettings.model_validate(model)  # alone first, so that an error names the key as it was passed
    except ValidationError as error:
        raise SetupError(explain(error, ModelSettings, "key")) from None
    block = {"source": vlm} if isinstance(vlm, str | os.PathLike) else vlm
    return read_settings({"models": [model], "vlm": json.loads(_to_json(block))})


def read_request(model: ServedModel, arguments: Mapping[str, Any]) -> Request:
    sent = {name: value for name, value in arguments.items() if value is not None}
    makes_clips = model.card.grid.num_frames.values[-1] > 1
    output_format = sent.pop("output_format", "mp4" if makes_clips else "png")
    if output_format not in OUTPUT_FORMATS:
        message = f"output_format must be one of {', '.join(OUTPUT_FORMATS)}, not {output_format!r}"
        raise Refused(message, "output_format")
    valid = _CLIP_FIELDS if output_format == "mp4" else _IMAGE_FIELDS
    if unknown := [name for name in sent if name not in valid]:
        raise Refused(unknown_name("field", unknown[0], valid), unknown[0])

    picture = {"image": _picture_bytes(sent.pop("image"))} if "image" in sent else {}
    if output_format == "mp4":
        fields, warnings = _validated(VideoFields, sent).for_model(model)
        image_format = None
    else:
        image = _validated(ImageFields, sent | {"output_format": output_format})
        fields, warnings, image_format = image.clip_fields(), [], image.image_format()
    clips = (listed_defaults(model) | fields).get("best_of", 1)
    return Request(fields | picture, image_format, warnings, clips)


def _validated(schema: type[Schema], sent: Mapping[str, Any]) -> Schema:
    try:
        return schema.model_validate_json(_to_json(sent))
    except ValidationError as error:
        raise refusal(error, schema) from None


def _to_json(values: object) -> str:
    """The schemas are strict, so paths, tuples and NumPy or torch values take their JSON form first."""

    def convert(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise Refused(f"{value!r:.60} is not a valid value; pass text, numbers, paths, lists or dicts")

    return json.dumps(values, default=convert)


def _picture_bytes(picture: object) -> bytes:
    match picture:
        case bytes() | bytearray():
            return bytes(picture)
        case Image.Image():
            return _encode_losslessly(picture)
        case os.PathLike():
            return read_bytes(Path(picture).expanduser(), MAX_BODY_BYTES)
        case str():
            path = os.path.expanduser(picture)  # noqa: PTH111
            if os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises for long base64 text)
                return read_bytes(Path(path), MAX_BODY_BYTES)
            try:
                return decode_inline(picture)
            except Refused:
                raise Refused(f"image: {picture!r:.200} is neither a file nor base64", "image") from None
    raise Refused(f"image must be a path, bytes or a PIL image, not {type(picture).__name__}", "image")


def _encode_losslessly(picture: Image.Image) -> bytes:
    """Keeps orientation, colour profile and transparency, to give the same result as the picture's file."""
    picture.load()
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = picture.getexif().get(ExifTags.Base.Orientation, 1)
    try:
        picture.save(file, "PNG" if picture.mode in _PNG_MODES else "TIFF", exif=exif, compress_level=1)
    except OSError as error:
        raise Refused(f"image: {error}; convert it to RGB", "image") from None
    return file.getvalue()
