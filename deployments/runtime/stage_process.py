"""A stage's process on its node: it moves to its planned GPU, resolves `auto`, and takes turns there."""

import contextlib
import fcntl
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

import psutil
import ray

from deployments.planning.hardware import NO_DRIVER, smallest_gpu_bytes, this_node
from deployments.planning.nvml import listed
from deployments.planning.stage_setup import StageSetup
from models.errors import SetupError
from models.memory.fit import without_auto
from models.memory.turns import GpuTurns
from models.spec import Spec

logger = logging.getLogger("ray.serve")


class StageProcess:
    """Make it before CUDA starts. The methods block, so they belong on the stage's worker thread."""

    def __init__(self, setup: StageSetup, *, is_rank: bool = False) -> None:
        self.options = without_auto(setup.options)
        self._turns: GpuTurns | None = None
        self._idle = self._claim = 0
        if setup.options.device == "cpu":
            return
        # A rank stays on the GPU that Ray gave it, and is planned for whichever that is.
        index = 0
        if not is_rank:
            self._slot, index = _take_slot(setup.name)
        gpu = move_to_gpu(setup.gpu_offsets[index % len(setup.gpu_offsets)])
        node = this_node()
        if not node.gpus:
            if not setup.may_use_cpu:
                raise SetupError(node.gpu_fault or NO_DRIVER)
            logger.warning("Using the CPU, because %s", node.gpu_fault or NO_DRIVER)
            self.options = replace(self.options, device="cpu")
            return
        allowance = setup.allowance(smallest_gpu_bytes([node]), extra=index >= len(setup.gpu_offsets))
        if allowance:
            self.options, self._idle = allowance.apply(setup.options), allowance.idle
            self._default = setup.plan.demands[setup.name].spec
            self._turns = GpuTurns(_node_folder() / f"gpu-{gpu}", allowance.budget.bytes - allowance.idle)
        logger.info("%s is on GPU %s with offload: %s", setup.name, gpu, self.options.offload)

    def take_turn(self, specs: Sequence[Spec]) -> None:
        """Waits until the GPU has room for this batch."""
        options = self.options
        if self._turns and options.budget:
            peak = options.budget.peak(specs[0], options.offload, options.vae_tiling, len(specs))
            self._claim = peak - self._idle
            self._turns.take(self._claim)

    def give_way(self, release: Callable[[], None]) -> None:
        """Between two steps, lets a waiting stage go first, so that no decode waits for a whole denoise."""
        if self._turns and self._turns.someone_waits():
            release()
            self._turns.take(self._claim)

    def end_turn(self) -> None:
        if self._turns:
            self._turns.leave()

    def warm_up_turn(self) -> contextlib.AbstractContextManager[None]:
        """For loading a stage that runs the default request as it starts."""
        return self.turn([self._default]) if self._turns else contextlib.nullcontext()

    @contextlib.contextmanager
    def turn(self, specs: Sequence[Spec]) -> Iterator[None]:
        self.take_turn(specs)
        try:
            yield
        finally:
            self.end_turn()


def move_to_gpu(offset: int) -> str:
    """Shows CUDA the GPU that is `offset` further along the node than Ray's, and returns its id."""
    own = str(ray.get_gpu_ids()[0])
    if offset:
        gpus = _node_gpus()
        own = os.environ["CUDA_VISIBLE_DEVICES"] = gpus[(gpus.index(own) + offset) % len(gpus)]
    return own


def _node_gpus() -> list[str]:
    """Ray has replaced this process's CUDA_VISIBLE_DEVICES, but the raylet that started it has the node's."""
    here = ray.get_runtime_context().get_node_id()
    count = next(int(node["Resources"]["GPU"]) for node in ray.nodes() if node["NodeID"] == here)
    raylet = next(parent for parent in psutil.Process().parents() if parent.name() == "raylet")
    visible = raylet.environ().get("CUDA_VISIBLE_DEVICES")
    return listed(visible)[:count] if visible else [str(index) for index in range(count)]


def _node_folder() -> Path:
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "reelserve", context.get_node_id()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _take_slot(deployment: str) -> tuple[IO[bytes], int]:
    """Numbers a deployment's live replicas on this node. The number is ours while the file stays open."""
    for index in itertools.count():
        file = (_node_folder() / f"{deployment}.{index}").open("wb")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
        else:
            break
    return file, index
