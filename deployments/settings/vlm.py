"""The `vlm` and `media` keys. None stands for `auto`."""

from typing import Annotated, Literal

from pydantic import Field, IPvAnyNetwork

from deployments.settings.base import Auto, Folder, Section, Source
from deployments.settings.model import Count, Share


class VlmSettings(Section):
    source: Source = Field(default="auto", min_length=1)
    name: str | None = Field(default=None, min_length=1, max_length=200)
    revision: str | None = None
    trust_remote_code: bool = False
    gpus: Auto[Share] = None
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    threads: Auto[Count] = None
    max_context: int = Field(default=32768, ge=2)  # or the model's own, if that is less
    max_batch: Count = 16  # answers in one forward pass
    max_batch_tokens: Count = 65536  # cached by all running answers together
    video_fps: float = Field(default=1, gt=0, le=60)
    max_frames: int = Field(default=32, ge=1, le=240)  # of one video
    judge_frames: Auto[Annotated[int, Field(ge=1, le=32)]] = None  # of each `best_of` candidate


class MediaSettings(Section):
    """Where `image_url` and `video_url` may point."""

    private_networks: list[IPvAnyNetwork] = Field(default=[])  # allowed besides the public internet
    local_folders: list[Folder] = Field(default=[])
    max_bytes: Count = 64 * 2**20  # of one file
    timeout_s: float = Field(default=30, gt=0)  # for one file, redirects included
    max_redirects: int = Field(default=3, ge=0, le=20)
