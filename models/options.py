"""How a model is loaded. Torch-free, so the builder can make it."""

from dataclasses import dataclass

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@dataclass(frozen=True)
class LoadOptions:
    device: str = "cpu"  # "cpu" or "cuda"
    dtype: str = "fp32"  # a key of DTYPES
    threads: int | None = None  # None shares the machine's cores among a replica's ranks
    attention: str = "native"  # a diffusers backend name
    cache_negative: bool = False
