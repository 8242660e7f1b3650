"""The thread that does a stage's tensor work, and what the stage needs to know about its process.

`RayWorker` implements it for a Ray actor, and `LocalWorker` for the caller's own process.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class Worker(ABC):
    """Each stage has one. Its thread keeps the event loop free for health checks and cancels.

    Cancelling a call cannot stop the thread, so the next call queues behind it and the two never overlap.
    """

    shared_folder: Path  # the same for all stages on this machine, which coordinate through files in it

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        """Created on first use, so that a new `Worker` can be pickled and sent to its replica."""
        return ThreadPoolExecutor(1, "tensors")

    async def load(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs a function that loads weights. The function itself enters `loading`."""
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._compute, function, *arguments))

    def run_later(self, function: Callable[[], object]) -> None:
        """Queues a clean-up without waiting, so it also works in a task that is being cancelled."""
        self._thread.submit(self._compute, function)

    def _compute(self, function: Callable[..., T], *arguments: Any) -> T:
        with self.computing():
            return function(*arguments)

    @abstractmethod
    def loading(self) -> AbstractContextManager[None]:
        """Surrounds the loading of weights."""

    @abstractmethod
    def computing(self) -> AbstractContextManager[None]:
        """Surrounds each call on the thread."""

    @abstractmethod
    def claim_replica_index(self, deployment: str, index: int) -> bool:
        """Takes this number among the deployment's live replicas on this machine, unless another has it.

        On success, the number that this replica had before becomes free.
        """

    @abstractmethod
    def gpu_count(self) -> int:
        """How many GPUs this machine offers to the stages."""

    @abstractmethod
    def gpu_share(self, requested: float) -> float:
        """The fraction of a GPU that this stage was given. A `ray_actor_options` block can change it."""

    @abstractmethod
    def select_gpu(self, offset: int) -> str:
        """Moves `offset` GPUs along from the assigned one, before CUDA starts. Returns the GPU's id."""
