"""One entry of `models`. None stands for `auto`."""

from typing import Annotated, Any, Literal

from pydantic import Field

from deployments.settings.base import Auto, Section, Source

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]


class GpuShares(Section):
    text_encoder: Auto[Share] = None
    denoiser: Auto[Share] = None  # per rank
    vae_decoder: Auto[Share] = None


class ModelSettings(Section):
    source: Source = Field("auto", min_length=1)
    name: str | None = Field(None, min_length=1, max_length=200)
    revision: str | None = None
    family: str = "auto"
    options: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    gpus: Auto[GpuShares] = None
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    cfg_parallel: int = 1  # the family's card says which are valid
    sequence_parallel: int = 1
    threads: Auto[Count] = None
    attention: str = "auto"
    compile: Literal["auto", False] = "auto"
    offload: Literal["none"] = "none"
    quant: None = None
    loras: dict[str, Any] = Field({}, max_length=0)
    cache_negative: bool = False
    max_pixels: Auto[Count] = None  # width x height x frames of one clip
