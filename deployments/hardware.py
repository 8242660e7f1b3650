"""The machines of the Ray cluster."""

import os
from dataclasses import dataclass

import pynvml
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@dataclass(frozen=True)
class Node:
    id: str
    gpus: int
    gpu_gib: float | None = None  # None if Ray counts GPUs that no driver knows of


def _visible(variable: str | None) -> list[int]:
    """By index where CUDA_VISIBLE_DEVICES gives indices; otherwise just as many."""
    every = list(range(pynvml.nvmlDeviceGetCount()))
    if variable is None:
        return every
    names = [name.strip() for name in variable.split(",") if name.strip() not in ("", "-1")]
    return [i for i in every if str(i) in names] if all(map(str.isdigit, names)) else every[: len(names)]


def gpu_gib(visible: str | None = None) -> float | None:
    """The memory of this machine's smallest GPU. Asks the driver, because torch is slow to import."""
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in _visible(visible)]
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
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        memory = gpu_gib(visible)
        return [Node("local", 0 if memory is None else len(_visible(visible)), memory)]
    nodes = []
    for node in ray.nodes():
        if node["Alive"]:
            gpus = int(node["Resources"].get("GPU", 0))
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ask = ray.remote(gpu_gib).options(num_cpus=0, scheduling_strategy=there)
            nodes.append(Node(node["NodeID"], gpus, ray.get(ask.remote()) if gpus else None))
    return nodes
