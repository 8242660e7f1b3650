"""One entry of the config's `models`, and the checks that its keys suit each other. None means `auto`."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from deployments.settings.base import Auto, Folder, Section, Source, Weights
from models.errors import SetupError
from models.parallel.layout import ParallelLayout
from models.spec.card import Card

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Size = Annotated[str, Field(pattern=r"^[1-9][0-9]{0,4}(x[1-9][0-9]{0,4}){1,2}$")]  # 1024x1024, or 832x480x81
OFFLOADED = ("model", "sequential")
MAX_RING = 64
MAX_SHARDS = 16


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
    ring_parallel: Annotated[int, Field(ge=1, le=MAX_RING)] = 1
    tensor_parallel: int = 1
    shard_weights: Auto[bool | int] = False  # a number gives the ranks, where no other key does
    threads: Auto[Count] = None
    attention: str = "auto"
    hub_kernels: bool = False
    compile: Auto[bool] = None
    warm_sizes: list[Size] = Field(default=[], max_length=16)
    cuda_graphs: bool = False
    offload: Literal["auto", "none", "model", "sequential"] = "auto"
    quant: Literal["fp8", "int8", "fp8-dynamic", "int8-dynamic"] | None = None
    loras: dict[str, LoraSettings] = Field(default={})
    lora_dir: Folder | None = None
    lora_dir_gib: Auto[Annotated[float, Field(gt=0, le=1024)]] = None
    vae_tiling: Auto[bool] = None
    vae_parallel: Count = 1
    cache_negative: bool = False
    deterministic: bool = False
    max_pixels: Auto[Count] = None  # width x height x frames of one clip

    @field_validator("shard_weights", mode="before")
    @classmethod
    def _flag_or_ranks(cls, value: Any) -> Any:
        if (
            value in (None, "auto")
            or type(value) is bool
            or (type(value) is int and 2 <= value <= MAX_SHARDS)
        ):
            return value
        raise ValueError(f"valid: true, false, auto, or a number of ranks from 2 to {MAX_SHARDS}")

    @property
    def parallel(self) -> ParallelLayout:
        """`shard_weights: auto` counts as false until planning has chosen."""
        degrees = self.cfg_parallel, self.sequence_parallel, self.ring_parallel, self.tensor_parallel
        return ParallelLayout(*degrees, bool(self.shard_weights), repeat=int(self.shard_weights or 1))


def compile_obstacle(settings: ModelSettings, card: Card) -> str | None:
    """What rules out `torch.compile` for this model, if anything does."""
    if not card.compiles:
        return f"the {card.family} family"
    return "offload" if settings.offload in OFFLOADED else None


def warm_sizes(settings: ModelSettings, card: Card) -> tuple[tuple[int, int, int], ...]:
    """Width, height and frames. A size that gives no frames has the default request's."""
    sizes = ([*map(int, size.split("x")), card.defaults["num_frames"]] for size in settings.warm_sizes)
    return tuple((width, height, frames) for width, height, frames, *_ in sizes)


def check_settings(settings: ModelSettings, card: Card) -> None:
    if settings.cache_negative and not card.guided_by:
        raise SetupError(f"cache_negative: {settings.source} takes no negative prompt; valid: false")
    if settings.compile and (obstacle := compile_obstacle(settings, card)):
        raise SetupError(f"compile cannot be combined with {obstacle}; valid: auto, false")
    times_kernels = card.splits_tokens and settings.dtype != "fp32" and not settings.deterministic
    if settings.hub_kernels and not (settings.attention == "auto" and times_kernels):
        raise SetupError(
            "hub_kernels only adds to the choices of attention: auto, which has none in fp32, under "
            "deterministic, or for the sd and generic families; remove it"
        )
    _check_warm_sizes(settings, card)
    if settings.cuda_graphs and (obstacle := _cuda_graphs_obstacle(settings, card)):
        raise SetupError(f"cuda_graphs cannot be combined with {obstacle}; valid: false")
    for key in ("components", "quant", "loras", "lora_dir") if card.fixed_weights else ():
        if getattr(settings, key):
            raise SetupError(f"{key} does not apply to the {card.family} family; remove it")
    if settings.lora_dir_gib and not settings.lora_dir:
        raise SetupError("lora_dir_gib needs a lora_dir; remove it")
    if settings.vae_parallel > 1 and card.decode_axis is None:
        raise SetupError(f"vae_parallel: the {card.family} family cannot share a decode; valid: 1")


def _check_warm_sizes(settings: ModelSettings, card: Card) -> None:
    if settings.warm_sizes and not card.compiles:
        raise SetupError(f"warm_sizes does not apply to the {card.family} family; remove it")
    for given, size in zip(settings.warm_sizes, warm_sizes(settings, card), strict=True):
        for name, value in zip(("width", "height", "num_frames"), size, strict=True):
            if value not in (valid := getattr(card.grid, name)).values:
                nearest = " or ".join(map(str, valid.neighbours(value)))
                raise SetupError(f"warm_sizes: {given} has a {name} that the model lacks; use {nearest}")


def _cuda_graphs_obstacle(settings: ModelSettings, card: Card) -> str | None:
    """A recorded pass reads the same weights at the same addresses, and runs no Python."""
    obstacles = {
        f"the {card.family} family": not card.records_graphs,
        "offload": settings.offload in OFFLOADED,
        "tensor_parallel": settings.tensor_parallel > 1,
        "sequence_parallel": settings.sequence_parallel > 1,
        "ring_parallel": settings.ring_parallel > 1,
        "shard_weights": settings.shard_weights,
        # Uncompiled, its layers wait for the GPU.
        "int8-dynamic unless compile is true": settings.quant == "int8-dynamic" and not settings.compile,
        "lora_dir": settings.lora_dir,
        "loras that are not merged": any(not lora.merge for lora in settings.loras.values()),
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def check_gpu_settings(settings: ModelSettings, *, on_gpu: bool) -> None:
    for key in () if on_gpu else ("cuda_graphs", "hub_kernels"):
        if getattr(settings, key):
            raise SetupError(f"{key} needs a GPU, but this denoiser has none; valid: false")
    if settings.offload in OFFLOADED and not on_gpu:
        raise SetupError(
            f"offload: {settings.offload} moves weights off a GPU, but this denoiser has none; "
            "valid: auto, none"
        )
