"""The machines of the Ray cluster."""

from dataclasses import dataclass

import pynvml
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@dataclass(frozen=True)
class Node:
    id: str
    gpus: int
    gpu_gib: float | None = None  # None if Ray counts GPUs that no driver knows of


def gpu_gib() -> float | None:
    """The memory of this machine's smallest GPU. Asks the driver, because torch is slow to import."""
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return None
    try:
        return min((pynvml.nvmlDeviceGetMemoryInfo(h).total / 2**30 for h in handles), default=None)
    except pynvml.NVMLError:  # a GPU that shares the host's memory, or hides its size
        return 0.0


def dashboard_url() -> str | None:
    address = ray._private.services.get_webui_url_from_internal_kv()
    return f"http://{address}" if address else None


def cluster_nodes() -> list[Node]:
    if not ray.is_initialized():  # `serve run reelserve.app:build` builds before it starts Ray
        memory = gpu_gib()
        return [Node("local", 0 if memory is None else pynvml.nvmlDeviceGetCount(), memory)]
    nodes = []
    for node in ray.nodes():
        if node["Alive"]:
            gpus = int(node["Resources"].get("GPU", 0))
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ask = ray.remote(gpu_gib).options(num_cpus=0, scheduling_strategy=there)
            nodes.append(Node(node["NodeID"], gpus, ray.get(ask.remote()) if gpus else None))
    return nodes
