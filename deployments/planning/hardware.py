"""The machines of the Ray cluster."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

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


def dashboard_url() -> str | None:
    address = ray._private.services.get_webui_url_from_internal_kv()
    return f"http://{address}" if address else None


def cluster_nodes() -> list[Node]:
    if not ray.is_initialized():  # `serve run reelserve.app:build` builds before it starts Ray
        return [this_node()]
    alive = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]}
    here = ray.get_runtime_context().get_node_id()
    nodes = []
    for node_id, gpus in alive.items():
        if gpus:  # in a task, which has the node's CUDA_VISIBLE_DEVICES and not its caller's
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            node = ray.get(ray.remote(this_node).options(num_cpus=0, scheduling_strategy=there).remote())
            node = node if node.gpus else replace(node, gpu_fault=node.gpu_fault or NO_DRIVER)
        else:
            node = this_node() if node_id == here else Node(node_id, 0)
        nodes.append(replace(node, id=node_id, gpus=gpus, gpu_gib=node.gpu_gib if gpus else None))
    return nodes


def _host_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)
