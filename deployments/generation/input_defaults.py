"""The defaults that follow a request's own picture or video: its size, length and frame rate."""

import math
from collections.abc import Mapping
from typing import Any

from deployments.generation.defaults import frames_for, listed_defaults
from deployments.generation.exact_size import Size, default_output_size
from deployments.generation.fit import matching_size
from deployments.generation.input_files import VIDEO_FIELDS, InputFile
from deployments.generation.read_inputs import count_frames, read_size, read_video_info
from deployments.generation.tasks import EXTEND, SOURCE_AUDIO
from deployments.ingress.schemas.clips import MAX_FPS, MAX_OUTPUT_SIDE, MIN_FPS
from deployments.planning.served_models import ServedModel
from models.errors import Refused

# A model makes a poor picture far above its own size. So a larger source is generated at the default area.
MAX_PICTURE_PIXELS = 2**21
MAX_VIDEO_AREAS = 2.5  # times the default area, which lets a 480p model keep a 720p source's size
_SIZE_FIELDS = frozenset({"size", "width", "height", "resolution"})


async def input_defaults(
    model: ServedModel, sent: Mapping[str, Any], source: InputFile, *, like_source: bool
) -> tuple[dict[str, Any], list[str]]:
    """Fields to add to `sent`, and warnings. An edit or an extension is `like_source` in size and rate."""
    defaults, sized = listed_defaults(model), bool(_SIZE_FIELDS & sent.keys())
    if sized and sent.get("fit") == "match":
        raise Refused("fit: match chooses the size; omit the size, or send fit: crop or pad", "fit")
    matches = sent.get("fit", None if like_source else defaults.get("fit")) == "match"
    fields: dict[str, Any] = {}
    warnings: list[str] = []
    video = await read_video_info(source) if source.role in VIDEO_FIELDS else None
    if video:
        fps = sent.get("fps", min(max(video.fps, MIN_FPS), MAX_FPS) if like_source else defaults["fps"])
        fields["fps"] = fps
        if EXTEND not in sent:
            fields["num_frames"], warnings = await _length(model, sent, source, fps)
            warnings += ["the sound of video is not kept"] if video.sound and source.role == "video" else []
        else:
            fields |= default_output_size(sent, _output_size(video.size, even=True))
            # Every job of a silent model is stored with audio: false, so muting needs a field of its own.
            if sent.get("audio") is False:
                fields[SOURCE_AUDIO] = False
    if not sized and (matches or like_source):
        size, area = video.size if video else await read_size(source), defaults["width"] * defaults["height"]
        width, height = matching_size(model.card, size, area)
        if matches:
            return fields | {"width": width, "height": height}, warnings
        output = _output_size(size, even=video is not None)
        fields |= {"size": "{}x{}".format(*output), **default_output_size(sent, output)}
        if math.prod(output) > (MAX_VIDEO_AREAS * area if video else max(area, MAX_PICTURE_PIXELS)):
            fields |= {"width": width, "height": height}
    return fields, warnings


async def _length(
    model: ServedModel, sent: Mapping[str, Any], source: InputFile, fps: float
) -> tuple[int, list[str]]:
    """Unless the request says otherwise: the default length, or as much of it as the video has."""
    if "seconds" in sent:
        return frames_for(model, sent["seconds"], fps, sent.get("num_frames"))
    if "num_frames" in sent:
        return sent["num_frames"], []
    has, valid = await count_frames(source, fps), model.card.grid.num_frames.values
    most = min(has, listed_defaults(model)["num_frames"])
    frames = max((count for count in valid if count <= most), default=valid[0])
    cut = (
        f"{source.role} has {has} frames at {fps:g} fps, and only the first {frames} are used; "
        "num_frames or seconds sets the length"
    )
    return frames, [cut] if frames < has else []


def _output_size(size: Size, even: bool) -> Size:
    scale, step = min(1, MAX_OUTPUT_SIDE / max(size)), 2 if even else 1
    width, height = (max(2, round(side * scale) // step * step) for side in size)
    return width, height
