"""Turns `Pipeline`'s Python arguments into a config and a request, with the service's own validation."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from deployments.generation.defaults import listed_defaults
from deployments.generation.resolve import ImageFormat
from deployments.generation.tasks import choose_task
from deployments.ingress.body import refusal
from deployments.ingress.schemas.clips import ClipFields
from deployments.ingress.schemas.images import ImageFields
from deployments.ingress.schemas.videos import ExtensionFields, VideoFields
from deployments.planning.served_models import ServedModel
from deployments.settings.model import ModelSettings
from deployments.settings.service import Settings, read_settings
from deployments.settings.validation import explain, unknown_name
from models.errors import Refused, SetupError
from reelserve.client import Output
from reelserve.media_fields import makes_clip, with_media
from reelserve.pipeline.media import as_file

Schema = TypeVar("Schema", bound=BaseModel)
Action = Literal["generate", "edit", "extend"]

OUTPUT_FORMATS = ("mp4", "webm", "gif", "png", "jpeg", "webp")
_SHARED_FIELDS = (*ClipFields.model_fields, "size", "num_inference_steps")
_CLIP_FIELDS, _IMAGE_FIELDS = (*_SHARED_FIELDS, "seconds"), (*_SHARED_FIELDS, "output_compression")


@dataclass(frozen=True)
class Request:
    fields: dict[str, Any]  # for `GenerationService.resolve`
    image_format: ImageFormat | None  # None makes a clip
    warnings: list[str]
    like_source: bool  # an edit or an extension, whose size and rate are its source's


def service_settings(model_keys: Mapping[str, Any], vlm: object, embed_prompt: bool) -> Settings:
    model = json.loads(_to_json(model_keys))
    try:
        ModelSettings.model_validate(model)  # alone first, so that an error names the key as it was passed
    except ValidationError as error:
        raise SetupError(explain(error, ModelSettings, "key")) from None
    block = {"source": vlm} if isinstance(vlm, str | os.PathLike) else vlm
    return read_settings(
        {"models": [model], "vlm": json.loads(_to_json(block)), "embed_prompt": embed_prompt}
    )


def read_request(model: ServedModel, arguments: Mapping[str, Any], action: Action) -> Request:
    sent = {name: value for name, value in arguments.items() if value is not None}
    is_clip = _is_clip(model, sent, action)
    valid = _CLIP_FIELDS if is_clip else _IMAGE_FIELDS
    if unknown := [name for name in sent if name not in valid]:
        raise Refused(unknown_name("field", unknown[0], valid), unknown[0])

    # The files are left out while the fields are validated, and each one's number stands for it.
    given: list[object] = []

    def number(_: str, media: object) -> str:
        given.append(media)
        return str(len(given) - 1)

    numbered, image_format, warnings = with_media(sent, number), None, list[str]()
    if is_clip:
        clip = _validated(ExtensionFields if action == "extend" else VideoFields, numbered)
        fields, warnings = clip.for_model(model) if action == "generate" else (clip.edit_fields(), [])
    else:
        image = _validated(ImageFields, numbered)
        fields, image_format = image.clip_fields(), image.image_format()
    if action == "edit":
        fields = _for_edit(model, fields, sent.get("video"))
    fps = fields.get("fps") or listed_defaults(model).get("fps", 1)
    fields = with_media(fields, lambda name, index: as_file(name, given[int(index)], fps))
    return Request(fields, image_format, warnings, like_source=action != "generate")


def _is_clip(model: ServedModel, sent: Mapping[str, Any], action: Action) -> bool:
    by_default = model.card.grid.num_frames.values[-1] > 1 if action == "generate" else "video" in sent
    if (output_format := sent.get("output_format")) is None:
        return by_default
    if output_format not in OUTPUT_FORMATS:
        message = f"output_format must be one of {', '.join(OUTPUT_FORMATS)}, not {output_format!r}"
        raise Refused(message, "output_format")
    is_clip = makes_clip(output_format, sent)
    if action != "generate" and is_clip != by_default:
        valid = "a video gives mp4, webm, gif or webp" if by_default else "a picture gives a still image"
        raise Refused(f"output_format {output_format} does not suit the source: {valid}", "output_format")
    return is_clip


def _for_edit(model: ServedModel, fields: dict[str, Any], video: object) -> dict[str, Any]:
    """What the edit routes add: a first frame is no edit, and an earlier clip is redrawn whole."""
    if video is None and choose_task(model, fields) == "i2v":
        message = f"{model.name} takes a picture as a clip's first frame, and cannot edit it"
        raise Refused(f"{message}; use an image model, or generate with image", "image")
    if isinstance(video, Output) and not {"num_frames", "seconds", "fps"} & fields.keys():
        effective = video.report.effective
        if effective["frames"] in model.card.grid.num_frames.values and "generations" not in effective:
            return fields | {"num_frames": effective["frames"]}
    return fields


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
