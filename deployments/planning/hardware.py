"""Describes a machine: its GPUs and its memory."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from deployments.planning.nvml import query_gpus

NO_DRIVER = (
    "Ray counts a GPU that no NVIDIA driver knows of; install driver 580 or later, "
    "and give a container `--gpus all`"
)
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Node:
    id: str
    gpus: int
    gpu_gib: float | None = None  # of its smallest GPU; None if unknown
    host_gib: float | None = None
    generation: int | None = None  # its oldest GPU's major compute capability; Ampere is 8
    gpu_fault: str | None = None  # why its GPUs cannot be used


def this_node() -> Node:
    gpus = query_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
    return Node("local", gpus.count, gpus.gib, _host_bytes() / 2**30, gpus.generation, gpus.fault)


def smallest_gpu_bytes(nodes: Sequence[Node] | None) -> int | None:
    """Ray may put a stage on any GPU, so memory is planned for the smallest."""
    return int(min((node.gpu_gib or 0 for node in nodes or () if node.gpus), default=0) * 2**30) or None


def _host_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)
