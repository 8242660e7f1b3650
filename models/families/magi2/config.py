"""MAGI-2's checkpoint layout, clip lengths and sizes, and the optional magi2.json that overrides them.

It imports no torch, so the ingress can validate requests with it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Any

from models.errors import Refused, SetupError
from models.families.magi2.arch import TransformerConfig, validate_like_default
from models.loading.checkpoint import Checkpoint

HUB_ID = "sand-ai/MAGI-2-preview"
OVERRIDES = "magi2.json"
SHARD_INDEX = "preview/model.safetensors.index.json"
TEXT_ENCODER = "text_encoder"
IMAGE_VAE = "vae/Wan2.2_VAE.pth"
VIDEO_CONFIG = "turbo_vae/TurboV3-Wan22-TinyShallow_7_7.json"
VIDEO_WEIGHTS = "turbo_vae/checkpoint.ckpt"
AUDIO_CONFIG = "stable-audio-open-1.0/model_config.json"
AUDIO_WEIGHTS = "stable-audio-open-1.0/model.safetensors"
FILES = (
    SHARD_INDEX,
    f"{TEXT_ENCODER}/config.json",
    f"{TEXT_ENCODER}/tokenizer_config.json",
    IMAGE_VAE,
    VIDEO_CONFIG,
    VIDEO_WEIGHTS,
    AUDIO_CONFIG,
    AUDIO_WEIGHTS,
)

FPS, SAMPLE_RATE = 12.5, 44_100
AUDIO_LATENTS_PER_SECOND = 25
SPATIAL_COMPRESSION, TEMPORAL_COMPRESSION = (
    16,
    4,
)  # the VAE's compression: pixels per latent along each side, and frames per latent
CANVAS_MULTIPLE = 32  # an input image's sides are rounded down to a multiple of this


@dataclass(frozen=True)
class Magi2Config:
    arch: TransformerConfig = TransformerConfig()  # noqa: RUF009 (frozen)
    # Width and height by name. The first is the default.
    resolutions: Mapping[str, tuple[int, int]] = field(
        default_factory=lambda: {"540p": (896, 512), "272p": (448, 256)}
    )
    seconds: float = 10.0
    steps: int = 100
    text_length: int = 7000

    @property
    def audio_latents(self) -> int:
        return max(1, round(AUDIO_LATENTS_PER_SECOND * self.seconds))

    @property
    def video_latents(self) -> int:
        return (self.audio_latents - 1) // 8 + 1

    @property
    def num_frames(self) -> int:
        return TEMPORAL_COMPRESSION * (self.video_latents - 1) + 1


def canvas_size(picture: tuple[int, int], side: int) -> tuple[int, int]:
    """The size to letterbox an input image to: its own aspect ratio, with `side` as the longer side."""
    w, h = picture
    canvas = (side, h * side // w) if w > h else (w * side // h, side)
    if min(canvas) < CANVAS_MULTIPLE:
        message = f"image is {w}x{h}, too narrow: at this size the limit is {side / CANVAS_MULTIPLE:g} to 1"
        raise Refused(message, "image")
    return canvas


def is_release(checkpoint: Checkpoint) -> bool:
    return checkpoint.source.lower() == HUB_ID.lower()


def read_config(checkpoint: Checkpoint) -> Magi2Config:
    if is_release(checkpoint) or checkpoint.file(OVERRIDES) is None:
        return Magi2Config()
    given = checkpoint.json(OVERRIDES)
    try:
        return Magi2Config(**dict(_setting(key, value) for key, value in given.items()))
    except SetupError as error:
        raise SetupError(f"{OVERRIDES} in {checkpoint.source}: {error}") from None


def require(checkpoint: Checkpoint, name: str) -> Path:
    path = checkpoint.file(name)
    if path is None:
        raise _lacks(checkpoint, [name])
    return path


def shard_names(checkpoint: Checkpoint) -> dict[str, str]:
    """The file that holds each of the transformer's tensors."""
    shards = checkpoint.json(SHARD_INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and PurePosixPath(name).name == name for name in shards.values()
    ):
        raise SetupError(f"{SHARD_INDEX} in {checkpoint.source} needs a weight_map of tensors to file names")
    return {tensor: f"preview/{name}" for tensor, name in shards.items()}


def check_folder(checkpoint: Checkpoint) -> None:
    """Reports all missing files at once, before any stage spends minutes loading."""
    shards = sorted(set(shard_names(checkpoint).values())) if checkpoint.file(SHARD_INDEX) else []
    if missing := [name for name in (*FILES, *shards) if checkpoint.file(name) is None]:
        raise _lacks(checkpoint, missing)


def list_some(names: list[str], shown: int = 8) -> str:
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def _lacks(checkpoint: Checkpoint, names: list[str]) -> SetupError:
    return SetupError(f"{checkpoint.source} lacks {list_some(names)}; MAGI-2 needs the layout of {HUB_ID}")


def _setting(key: str, value: Any) -> tuple[str, Any]:
    if key in ("arch_config", "resolutions"):
        if not isinstance(value, dict):
            raise SetupError(f"{key} must be an object")
        return ("arch", TransformerConfig.read(value)) if key == "arch_config" else (key, _sizes(value))
    valid = ["arch_config", *(f.name for f in fields(Magi2Config)[1:])]
    if key not in valid:
        raise SetupError(f"there is no key {key}; valid: {', '.join(valid)}")
    return key, validate_like_default(getattr(Magi2Config, key), value, key)


def _sizes(given: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    def valid(size: Any) -> bool:
        pair = isinstance(size, list) and len(size) == 2
        return pair and all(
            type(side) is int and side > 0 and side % SPATIAL_COMPRESSION == 0 for side in size
        )

    if not given or not all(map(valid, given.values())):
        raise SetupError(
            f"resolutions must map names to [width, height] in multiples of {SPATIAL_COMPRESSION}"
        )
    return {name: (width, height) for name, (width, height) in given.items()}
