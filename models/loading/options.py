"""The settings with which one stage is loaded. It does not import torch, so the builder can create them."""

import os
from dataclasses import dataclass, field

from models.memory.stage import Budget

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
QUANTS = ("fp8", "int8", "fp8-dynamic", "int8-dynamic")


@dataclass(frozen=True)
class Lora:
    source: str  # a file, a folder, a hub id or a hub URL
    weight_name: str | None = None
    expert: str = "high"  # which of Wan 2.2's experts it applies to: "high" or "low" noise, or "both"
    merge: bool = False  # whether it is added to the weights as they load, and so is always on
    strength: float = 1.0  # of a merged one


@dataclass(frozen=True)
class LoraDir:
    path: str
    max_bytes: int  # of one file, of one request's files, and of a rank's cache
    two_experts: bool = False

    @property
    def max_text_bytes(self) -> int:
        """The same bound for the text encoders' parts of the files."""
        return self.max_bytes // 4


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class LoadOptions:
    device: str = "cpu"  # "cpu" or "cuda"
    dtype: str = "fp32"  # a key of DTYPES
    vae_dtype: str | None = None  # a key of DTYPES; None is the reference pipeline's choice
    budget: Budget | None = None  # None if the stage's memory has not been planned
    shares_gpu: bool = False  # if so, cached GPU memory is released after each request
    threads: int | None = None  # None shares the machine's cores among a replica's ranks
    attention: str = "auto"  # or a diffusers backend name
    hub_kernels: bool = False  # whether `attention: auto` may download kernels from the hub
    compile: bool | None = False  # None is `auto`: compile, unless the compiler fails
    warm_sizes: tuple[tuple[int, int, int], ...] = ()  # width, height and frames, beside the default size
    cuda_graphs: bool = False
    cache_negative: bool = False
    deterministic: bool = False
    offload: str = "none"  # "none", "model" or "sequential"
    quant: str | None = None  # one of QUANTS
    components: dict[str, str] = field(
        default_factory=dict
    )  # a file, folder or hub URL for each replaced one
    loras: dict[str, Lora] = field(default_factory=dict)
    vae_tiling: bool | None = None  # None is `auto`: tile when a whole decode would not fit
    lora_dir: LoraDir | None = None
