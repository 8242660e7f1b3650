"""The messages that the stages send each other.

They hold no torch objects, so the ingress and the denoiser's coordinator can handle them without torch.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Array:
    """A tensor as contiguous bytes. Ray ships numpy without a copy, and numpy has no bfloat16."""

    data: np.ndarray
    dtype: str
    shape: tuple[int, ...]


Arrays = dict[str, Array]


@dataclass(frozen=True)
class Span:
    """When a stage worked, in seconds since the epoch."""

    stage: str
    start: float
    end: float


@dataclass
class Trace:
    """A batch's timings, peak memory and effective settings. Each stage adds its own and passes it on."""

    spans: list[Span] = field(default_factory=list)
    peak_memory_mb: dict[str, float] = field(default_factory=dict)
    effective: dict[str, object] = field(default_factory=dict)

    def __or__(self, other: "Trace") -> "Trace":
        return Trace(
            self.spans + other.spans,
            self.peak_memory_mb | other.peak_memory_mb,
            self.effective | other.effective,
        )


@dataclass(frozen=True)
class NoiseState:
    """An item's generator state, so that the next stage continues the same random sequence."""

    generator: np.ndarray
    drawn: bytes = b""  # the noise drawn so far, which the denoiser includes in `noise_sha256`


@dataclass(frozen=True)
class Notes:
    """What to report for one item: warnings, the caches that were used, and its own effective settings."""

    warnings: list[str] = field(default_factory=list)
    cache: list[str] = field(default_factory=list)
    effective: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class EncodedText:
    """The text encoder's output, for the denoiser. Lists have one entry for each item."""

    prompts: list[Arrays]
    negatives: list[Arrays]  # empty when guidance is off
    notes: list[Notes]
    trace: Trace
    weights: str = ""  # a digest of the encoder's weights


@dataclass(frozen=True)
class EncodedPictures:
    """The VAE's encoding of the input pictures, for the denoiser."""

    pictures: list[Arrays]
    noise: list[NoiseState]
    trace: Trace
    weights: str = ""  # a digest of the encoder's weights


@dataclass(frozen=True)
class Step:
    """The progress event for one finished denoising step."""

    index: int
    total: int
    ms: float
    latents: Array | None  # only for a step dump
    preview: np.ndarray | None = None  # uint8 [height, width, 3]


@dataclass(frozen=True)
class SavedRun:
    """A denoising run between two steps, in host memory. `DenoiseEngine.start` goes on from it."""

    step: int  # how many steps are done
    arrays: Arrays
    values: dict[str, Any]  # plain JSON; the engine ignores keys that it does not know

    @property
    def nbytes(self) -> int:
        return sum(array.data.nbytes for array in self.arrays.values())


@dataclass(frozen=True)
class Latents:
    """The denoiser's output, for the VAE. Arrays are batch first."""

    arrays: Arrays
    noise: list[NoiseState]


@dataclass(frozen=True)
class Denoised:
    """The denoiser's report, for the ingress."""

    noise_sha256: list[str]
    notes: list[Notes]
    trace: Trace


@dataclass(frozen=True)
class Frames:
    """The next chunk of decoded frames."""

    pixels: np.ndarray  # uint8 [batch, frames, height, width, 3]
    trace: Trace
    warnings: dict[int, list[str]] = field(default_factory=dict)  # by item, since the last frames


@dataclass(frozen=True)
class Sound:
    samples: np.ndarray  # float32 [batch, channels, samples]
    rate: int
    trace: Trace
