"""What both sides of a comparison share: timing, memory readings, a test image and the output type."""

import contextlib
import gc
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass
class RunOutput:
    """One request's outputs, in host memory."""

    pixels: np.ndarray  # uint8 [frames, height, width, 3]
    latents: torch.Tensor | None  # after the last step; None if the pipeline does not expose them
    sound: np.ndarray | None = None  # [channels, samples]
    seconds: dict[str, float] = field(default_factory=dict)  # by stage


def synchronized_time() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def release_memory(device: str) -> int:
    """Frees unreachable objects, and returns the bytes still in use: CUDA tensors, or the RSS on a CPU."""
    gc.collect()
    if device == "cpu":
        return psutil.Process().memory_info().rss
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    for path in CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            free = min(free, int(Path(path).read_text()) - psutil.Process().memory_info().rss)
    return free


def gradient_image(width: int, height: int) -> Image.Image:
    """A test image, for models that need an input image."""
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.stack([x, y, 255 - x], axis=-1).astype(np.uint8))
