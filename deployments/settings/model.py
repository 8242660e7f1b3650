"""One entry of the config's `models`, and the checks that its keys suit each other. None means `auto`."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from deployments.settings.base import Auto, Folder, Section, Source, Weights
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
    merge: bool = False
    strength: float = Field(default=1.0, ge=-10, le=10)

    @field_validator("expert", mode="before")
    @classmethod
    def _other_spellings(cls, value: Any) -> Any:
        high = dict.fromkeys(("None", "1", "transformer", "high_noise"), "high")
        return (high | dict.fromkeys(("2", "transformer_2", "low_noise"), "low")).get(str(value), value)

    @model_validator(mode="after")
    def _strength_needs_merge(self) -> "LoraSettings":
        if self.strength != 1 and not self.merge:
            raise ValueError("strength needs merge: true; without it, set the scale in defaults.lora")
        return self


class ModelSettings(Section):
    source: Source = Field(default="auto", min_length=1)
    name: str | None = Field(default=None, min_length=1, max_length=200)
    revision: str | None = None
    variant: Auto[Annotated[str, Field(min_length=1, max_length=40)]] = None
    configs: Annotated[Source, Field(min_length=1)] | None = None  # for an all-in-one file
    components: dict[str, Weights] = Field(default={})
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
    lora_dir: Folder | None = None
    lora_dir_gib: Auto[Annotated[float, Field(gt=0, le=1024)]] = None
    vae_tiling: Auto[bool] = None
    vae_parallel: Count = 1
    cache_negative: bool = False
    deterministic: bool = False
    max_pixels: Auto[Count] = None  # width x height x frames of one clip


def compile_obstacle(settings: ModelSettings, card: Card) -> str | None:
    """What rules out `torch.compile` for this model, if anything does."""
    if not card.compiles:
        return f"the {card.family} family"
    used = {"offload": settings.offload in OFFLOADED, "quant": settings.quant, "lora_dir": settings.lora_dir}
    used["loras that are not merged"] = any(not lora.merge for lora in settings.loras.values())
    return next((key for key, value in used.items() if value), None)


def check_settings(settings: ModelSettings, card: Card) -> None:
    if settings.cache_negative and not card.guided_by:
        raise SetupError(f"cache_negative: {settings.source} takes no negative prompt; valid: false")
    if settings.compile and (obstacle := compile_obstacle(settings, card)):
        raise SetupError(f"compile cannot be combined with {obstacle}; valid: auto, false")
    for key in ("components", "quant", "loras", "lora_dir") if card.fixed_weights else ():
        if getattr(settings, key):
            raise SetupError(f"{key} does not apply to the {card.family} family; remove it")
    if settings.lora_dir_gib and not settings.lora_dir:
        raise SetupError("lora_dir_gib needs a lora_dir; remove it")
    if settings.vae_parallel > 1 and card.decode_axis is None:
        raise SetupError(f"vae_parallel: the {card.family} family cannot share a decode; valid: 1")


def check_offload(settings: ModelSettings, *, on_gpu: bool) -> None:
    if settings.offload in OFFLOADED and not on_gpu:
        raise SetupError(
            f"offload: {settings.offload} moves weights off a GPU, but this denoiser has none; "
            "valid: auto, none"
        )
