"""The worker of a stage that has a Ray actor's process to itself."""

import contextlib
import fcntl
import gc
import logging
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO

import ray

from deployments.planning.nvml import visible_devices
from deployments.runtime.ray_private import raylet_environ
from deployments.runtime.worker import Worker
from models.errors import DeviceFailed


class RayWorker(Worker):
    _index_lock: IO[bytes] | None = None

    def __reduce__(self) -> tuple[type["RayWorker"], tuple[()]]:
        """Serve pickles a running replica's arguments again. Our lock and thread stay in this process."""
        return RayWorker, ()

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

    def claim_replica_index(self, deployment: str, index: int) -> bool:
        """Each number is a lock file, which the kernel frees when this process ends."""
        file = (self.shared_folder / f"{deployment}.{index}").open("wb")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        if self._index_lock:
            self._index_lock.close()
        self._index_lock = file
        return True

    def gpu_count(self) -> int:
        here = ray.get_runtime_context().get_node_id()
        return next(int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["NodeID"] == here)

    def gpu_share(self, requested: float) -> float:
        # Inside a placement group, Ray reports the share under the plain name too.
        return ray.get_runtime_context().get_assigned_resources().get("GPU", 0)

    def select_gpu(self, offset: int) -> str:
        gpu = str(ray.get_gpu_ids()[0])
        if offset:
            gpus = _node_gpus(self.gpu_count())
            gpu = os.environ["CUDA_VISIBLE_DEVICES"] = gpus[(gpus.index(gpu) + offset) % len(gpus)]
        return gpu


def _node_gpus(count: int) -> list[str]:
    """Ray overwrote this process's CUDA_VISIBLE_DEVICES, so read that of the raylet, which started it."""
    visible = raylet_environ().get("CUDA_VISIBLE_DEVICES")
    return visible_devices(visible)[:count] if visible else [str(index) for index in range(count)]
