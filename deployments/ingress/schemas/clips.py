"""The fields of a generation request, with their limits. None means omitted."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from deployments.generation.input_files import MEDIA_FIELDS
from deployments.ingress.schemas.media import Keyframe, Media
from deployments.media.clip_formats import ClipFormatName
from deployments.scheduling.ticket import Priority
from models.spec import MAX_SEED

MAX_PROMPT_CHARACTERS = 100_000
MAX_STEPS = 1000
MAX_SCHEDULE_VALUE = 10_000  # each scheduler has a narrower range
MAX_BEST_OF = 16
MAX_OUTPUT_SIDE = 4096
MIN_FPS, MAX_FPS = 0.1, 240
MAX_KEYFRAMES, MAX_REFERENCES = 32, 16

Name = Annotated[str, Field(max_length=200)]
Size = Annotated[
    int, Field(ge=-(2**31), le=2**31)
]  # loose, so that the model's own check can name valid sizes
Scale = Annotated[float, Field(ge=0, le=100)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
Schedule = Annotated[
    list[Annotated[float, Field(ge=0, le=MAX_SCHEDULE_VALUE)]],
    Field(min_length=1, max_length=MAX_STEPS, fail_fast=True),
]
Task = Literal["t2v", "i2v", "flf2v", "keyframes", "v2v", "control", "extend", "i2i", "inpaint", "edit"]
OutputSide = Annotated[int, Field(ge=2, le=MAX_OUTPUT_SIDE)]


class ClipFields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    # Fields that clients of other servers send, and what to do here instead.
    UNSUPPORTED: ClassVar[dict[str, str]] = {
        "mask_image": "send mask",
        "denoising_strength": "send strength",
        "quality": "more steps or a larger size give more detail",
        "style": "describe the style in prompt, or send lora",
        "format": "send output_format",
        "cfg_scale": "send guidance_scale",
        "sampler": "send scheduler",
        "generate_sound": "send audio",
        "webhook_url": "only a job has a webhook; send it to /v1/videos",
        "extra_params": "send each setting as a field of its own",
        "extra_body": "send each setting as a field of its own",
    }

    prompt: str = Field(max_length=MAX_PROMPT_CHARACTERS)
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT_CHARACTERS)
    model: Name | None = None
    task: Task | None = Field(None, description="By default the inputs decide it")
    image: Media | None = Field(None, description="The first frame, or the picture to edit")
    last_image: Media | None = Field(None, description="The last frame")
    keyframes: list[Keyframe] | None = Field(None, max_length=MAX_KEYFRAMES)
    video: Media | None = Field(None, description="Is redrawn, from its start at the request's fps")
    strength: float | None = Field(None, gt=0, le=1, description="How much of image or video is redrawn")
    mask: Media | None = Field(None, description="Transparent is repainted; without transparency, white")
    control_video: Media | None = None
    reference_images: list[Media] | None = Field(None, max_length=MAX_REFERENCES)
    fit: Literal["stretch", "crop", "pad", "match"] | None = Field(
        None, description="For a picture or video of other proportions"
    )
    width: Size | None = None
    height: Size | None = None
    resolution: Name | None = Field(None, description="A size by name, for models that list some")
    num_frames: Size | None = None
    fps: float | None = Field(None, ge=MIN_FPS, le=MAX_FPS)
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    guidance_scale: Scale | None = None
    guidance_scale_2: Scale | None = None
    true_cfg_scale: Scale | None = None
    audio_guidance_scale: Scale | None = None
    flow_shift: float | None = Field(None, ge=0.01, le=100)
    scheduler: Name | None = None
    seed: Seed | None = None
    noise_seed: Seed | None = None
    audio: bool | None = None
    output_width: OutputSide | None = None
    output_height: OutputSide | None = None
    output_format: ClipFormatName | None = None
    crf: int | None = Field(None, ge=0, le=100, description="The clip's quality; lower is better")
    two_stage: bool | None = Field(None, description="Denoise at half the size, then upsample and refine")
    lora: dict[Name, Annotated[float, Field(ge=-10, le=10)]] | None = Field(None, max_length=16)
    acceleration: Literal["exact", "fast", "fastest"] | None = None
    enhance_prompt: bool | None = Field(None, description="The VLM rewrites the prompt first")
    best_of: int | None = Field(None, ge=1, le=MAX_BEST_OF, description="The VLM picks among this many seeds")
    priority: Priority | None = Field(None, description="At most the tenant's max_priority")
    step_dump: bool | None = None
    timesteps: Schedule | None = Field(None, description="A custom schedule, descending. It sets steps")
    sigmas: Schedule | None = Field(None, description="A custom schedule of noise levels. Not with timesteps")
    model_revision: Name | None = Field(None, description="Refused unless it is what is loaded")
    dtype: Name | None = Field(None, description="Refused unless it is what is loaded")
    quant: Name | None = Field(None, description="Refused unless it is what is loaded")
    boundary_ratio: float | None = Field(
        None, ge=0, le=1, description="Refused unless it is the checkpoint's"
    )

    @field_validator("keyframes", "reference_images")
    @classmethod
    def _empty_is_omitted(cls, entries: list[Any] | None) -> list[Any] | None:
        return entries or None

    def media(self) -> dict[str, Any]:
        """The fields that hold pictures and videos, under the names of `/v1/clips`."""
        return self.model_dump(include=set[str](MEDIA_FIELDS), exclude_none=True)
