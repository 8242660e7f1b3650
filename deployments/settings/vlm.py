"""The `vlm` and `media` keys. None stands for `auto`."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, IPvAnyNetwork, field_validator, model_validator

from deployments.settings.base import Auto, Folder, Section, Source
from deployments.settings.model import Count, Share

_OUTSIDE_KEYS = {"url", "api_key_env", "timeout_s"}
_SHARED_KEYS = {"name", "video_fps", "max_frames", "judge_frames"}


class VlmSettings(Section):
    source: Source = Field(default="auto", min_length=1)
    name: str | None = Field(default=None, min_length=1, max_length=200)
    revision: str | None = None
    trust_remote_code: bool = False
    gpus: Auto[Share] = None
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    threads: Auto[Count] = None
    compile: Auto[bool] = None  # the decode step, on a CPU
    max_context: int = Field(default=32768, ge=2)  # or the model's own, if that is less
    max_batch: Count = 16  # answers in one forward pass
    max_batch_tokens: Count = 65536  # cached by all running answers together
    video_fps: float = Field(default=1, gt=0, le=60)
    max_frames: int = Field(default=32, ge=1, le=240)  # of one video
    judge_frames: Auto[Annotated[int, Field(ge=1, le=32)]] = None  # of each `best_of` candidate
    prefix_cache_gib: float = Field(default=1, ge=0, le=1024)  # of host memory; 0 turns the cache off
    # An OpenAI-compatible server, in place of `source`.
    url: str | None = Field(default=None, max_length=2000)
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,199}$")
    timeout_s: float = Field(default=120, gt=0, le=86400)  # that the server may stay silent

    @field_validator("url")
    @classmethod
    def _base_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must be an http(s) address, such as http://127.0.0.1:8001/v1")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("it cannot hold a password or a query; put the key's variable in api_key_env")
        return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/') or '/v1'}"

    @model_validator(mode="after")
    def _keys_suit_the_engine(self) -> Self:
        changed = self.model_dump(exclude_defaults=True).keys()
        if self.url and (unused := changed - _OUTSIDE_KEYS - _SHARED_KEYS):
            raise ValueError(f"{min(unused)} does not apply with url, where the server decides; remove one")
        if not self.url and (unused := changed & _OUTSIDE_KEYS):
            raise ValueError(f"{min(unused)} applies only to an outside engine; add url, or remove it")
        return self


class MediaSettings(Section):
    """Where `image_url` and `video_url` may point."""

    private_networks: list[IPvAnyNetwork] = Field(default=[])  # allowed besides the public internet
    local_folders: list[Folder] = Field(default=[])
    max_bytes: Count = 64 * 2**20  # of one file
    timeout_s: float = Field(default=30, gt=0)  # for one file, redirects included
    max_redirects: int = Field(default=3, ge=0, le=20)
