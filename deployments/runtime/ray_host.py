"""The host of a stage that has a Ray actor's process to itself."""

import contextlib
import fcntl
import gc
import itertools
import logging
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import psutil
import ray

from deployments.planning.nvml import visible_devices
from deployments.runtime.host import Host
from models.errors import DeviceFailed


class RayHost(Host):
    @cached_property
    def shared_folder(self) -> Path:  # type: ignore[override]
        context = ray.get_runtime_context()
        node = context.get_node_id()[:16]
        folder = Path(context.get_temp_dir(), context.get_session_name(), "reelserve", node)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Importing torch creates many permanent objects. Freezing them keeps later collections short."""
        gc.disable()
        try:
            yield
        finally:
            gc.collect()
            gc.freeze()
            gc.enable()

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        try:
            yield
        except DeviceFailed:
            logging.getLogger("ray.serve").exception("Exiting, so that Serve replaces this process")
            os._exit(1)

    def replica_index(self, deployment: str) -> int:
        """Takes the first free lock file. The kernel frees it when this process ends."""
        for index in itertools.count():
            self._lock_file = (self.shared_folder / f"{deployment}.{index}").open("wb")
            try:
                fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._lock_file.close()
            else:
                break
        return index

    def select_gpu(self, offset: int) -> str | None:
        if not (assigned := ray.get_gpu_ids()):  # a `ray_actor_options` block can take the GPU away
            return None
        gpu = str(assigned[0])
        if offset:
            gpus = _node_gpus()
            gpu = os.environ["CUDA_VISIBLE_DEVICES"] = gpus[(gpus.index(gpu) + offset) % len(gpus)]
        return gpu


def _node_gpus() -> list[str]:
    """Ray overwrote this process's CUDA_VISIBLE_DEVICES, so read that of the raylet, which started it."""
    here = ray.get_runtime_context().get_node_id()
    count = next(int(node["Resources"]["GPU"]) for node in ray.nodes() if node["NodeID"] == here)
    raylet = next(parent for parent in psutil.Process().parents() if parent.name() == "raylet")
    visible = raylet.environ().get("CUDA_VISIBLE_DEVICES")
    return visible_devices(visible)[:count] if visible else [str(index) for index in range(count)]
