"""The fields of a request, for type checkers. An omitted one takes the model's recommended value."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

from reelserve.client.answers import Job, Output

# A file's bytes or path, text in base64, or an earlier result: an `Output`, a `Job` or {"id": ...}.
Media = bytes | os.PathLike[str] | str | Output | Job | Mapping[str, Any]
ClipFormat = Literal["mp4", "webm", "gif", "webp"]
ImageFormat = Literal["png", "jpeg", "webp"]


class Keyframe(TypedDict):
    image: Media
    frame: int
    strength: NotRequired[float]


class CommonFields(TypedDict, total=False):
    """Those that no method has an argument for."""

    model: str
    task: Literal["t2v", "i2v", "flf2v", "keyframes", "v2v", "control", "extend", "i2i", "inpaint", "edit"]
    negative_prompt: str
    last_image: Media
    keyframes: Sequence[Keyframe]
    mask: Media
    control_video: Media
    reference_images: Sequence[Media]
    strength: float
    fit: Literal["stretch", "crop", "pad", "match"]
    width: int
    height: int
    resolution: str
    num_frames: int
    fps: float
    steps: int
    timesteps: list[float]
    sigmas: list[float]
    guidance_scale: float
    guidance_scale_2: float
    true_cfg_scale: float
    audio_guidance_scale: float
    flow_shift: float
    scheduler: str
    seed: int
    noise_seed: int
    audio: bool
    output_width: int
    output_height: int
    crf: int
    two_stage: bool
    lora: dict[str, float]
    acceleration: Literal["exact", "fast", "fastest"]
    enhance_prompt: bool
    best_of: int
    priority: Literal["low", "normal", "high"]
    step_dump: bool
    model_revision: str
    dtype: str
    quant: str
    boundary_ratio: float
    size: str  # for an image or a job
    output_compression: int  # for an image
    store: bool  # keeps an image in the service, which gives it an id


class VideoEditFields(CommonFields, total=False):
    image: Media
    seconds: float  # for a job


class Fields(VideoEditFields, total=False):
    """All the fields of a generation request."""

    video: Media
