"""One entry of the config's `models`, and the checks that its keys suit each other. None means `auto`."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from deployments.settings.base import Auto, Section, Source
from models.errors import SetupError
from models.spec.card import Card

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
OFFLOADED = ("model", "sequential")


class GpuShares(Section):
    text_encoder: Auto[Share] = None
    denoiser: Auto[Share] = None  # per rank
    vae_decoder: Auto[Share] = None


class LoraSettings(Section):
    source: Source = Field(min_length=1)
    weight_name: str | None = None
    expert: Literal["high", "low", "both"] = "high"

    @field_validator("expert", mode="before")
    @classmethod
    def _other_spellings(cls, value: Any) -> Any:
        high = dict.fromkeys(("None", "1", "transformer", "high_noise"), "high")
        return (high | dict.fromkeys(("2", "transformer_2", "low_noise"), "low")).get(str(value), value)


class ModelSettings(Section):
    source: Source = Field(default="auto", min_length=1)
    name: str | None = Field(default=None, min_length=1, max_length=200)
    revision: str | None = None
    family: str = "auto"
    options: dict[str, Any] = Field(default={})
    defaults: dict[str, Any] = Field(default={})
    gpus: Auto[GpuShares] = None
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    vae_dtype: Auto[Literal["bf16", "fp16", "fp32"]] = None
    cfg_parallel: int = 1  # the family's card says which are valid
    sequence_parallel: int = 1
    threads: Auto[Count] = None
    attention: str = "auto"
    compile: Auto[bool] = None
    offload: Literal["auto", "none", "model", "sequential"] = "auto"
    quant: Literal["fp8", "int8"] | None = None
    loras: dict[str, LoraSettings] = Field(default={})
    vae_tiling: Auto[bool] = None
    vae_parallel: Count = 1
    cache_negative: bool = False
    deterministic: bool = False
    max_pixels: Auto[Count] = None  # width x height x frames of one clip


def compile_obstacle(settings: ModelSettings, card: Card) -> str | None:
    """What rules out `torch.compile` for this model, if anything does."""
    if not card.compiles:
        return f"the {card.family} family"
    used = {"offload": settings.offload in OFFLOADED, "quant": settings.quant, "loras": settings.loras}
    return next((key for key, value in used.items() if value), None)


def check_settings(settings: ModelSettings, card: Card) -> None:
    if settings.cache_negative and not card.guided_by:
        raise SetupError(f"cache_negative: {settings.source} takes no negative prompt; valid: false")
    if settings.compile and (obstacle := compile_obstacle(settings, card)):
        raise SetupError(f"compile cannot be combined with {obstacle}; valid: auto, false")
    for key in ("quant", "loras") if card.fixed_weights else ():
        if getattr(settings, key):
            raise SetupError(f"{key} does not apply to the {card.family} family; remove it")
    if settings.vae_parallel > 1 and card.decode_axis is None:
        raise SetupError(f"vae_parallel: the {card.family} family cannot share a decode; valid: 1")


def check_offload(settings: ModelSettings, *, on_gpu: bool) -> None:
    if settings.offload in OFFLOADED and not on_gpu:
        raise SetupError(
            f"offload: {settings.offload} moves weights off a GPU, but this denoiser has none; "
            "valid: auto, none"
        )
