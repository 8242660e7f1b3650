"""Sets a stage up on its GPU, and makes it take turns with the other stages there when memory is short."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from deployments.planning.hardware import NO_DRIVER, smallest_gpu_bytes, this_node
from deployments.planning.stage_setup import StageSetup
from deployments.runtime.worker import Worker
from models.errors import SetupError
from models.memory.gpu_semaphore import GpuMemorySemaphore
from models.memory.plan import auto_offload_to_none
from models.memory.stage import Budget
from models.spec import Spec

logger = logging.getLogger("ray.serve")


class StageDevice:
    """Create it before CUDA starts. `options` are the stage's load options, with `auto` resolved.

    The methods block, so call them on the worker's thread.
    """

    def __init__(self, setup: StageSetup, worker: Worker, *, is_rank: bool = False) -> None:
        self._semaphore: GpuMemorySemaphore | None = None
        self._idle_bytes = self._claimed_bytes = self._index = 0
        self._turns: list[int] = []  # the claims of the `turn` blocks that are open
        if setup.options.device == "cuda":
            setup = setup.on_node_with(worker.gpu_count()).with_share(worker.gpu_share(setup.share))
        self._setup, self._worker, self.options = setup, worker, auto_offload_to_none(setup.options)
        if setup.options.device == "cpu":
            return
        if not is_rank or setup.share <= 0.5:  # a larger share keeps every other rank off its GPU
            self._index = next(i for i in itertools.count() if worker.claim_replica_index(setup.name, i))
        gpu = worker.select_gpu(setup.gpu_offsets[self._index % len(setup.gpu_offsets)])
        node = this_node()
        if not node.gpus:
            if not setup.may_use_cpu:
                raise SetupError(node.gpu_fault or NO_DRIVER)
            logger.warning("Using the CPU, because %s", node.gpu_fault or NO_DRIVER)
            self.options = replace(self.options, device="cpu")
            return
        self._gpu_bytes = smallest_gpu_bytes([node])
        allowance = setup.allowance(self._gpu_bytes, extra=self._index >= len(setup.gpu_offsets))
        if allowance:
            self.options, self._idle_bytes = allowance.apply(setup.options), allowance.idle
            self._default_spec = setup.plan.demands[setup.name].spec
            self._semaphore = GpuMemorySemaphore(
                worker.shared_folder / f"gpu-{gpu}", allowance.budget.bytes - allowance.idle
            )
        logger.info("%s is on GPU %s with offload: %s", setup.name, gpu, self.options.offload)

    def inherit_planned_budget(self) -> Budget | None:
        """Takes over the memory budget of a planned replica that has exited, and returns it.

        A replica that starts while the one it replaces is still draining gets only the spare memory at first.
        """
        planned = len(self._setup.gpu_offsets)
        if not self._semaphore or self._index < planned:
            return None
        if not self._worker.claim_replica_index(self._setup.name, self._index % planned):
            return None
        self._index %= planned
        allowance = self._setup.allowance(self._gpu_bytes)
        assert allowance
        self.options = replace(self.options, budget=allowance.budget)
        self._semaphore.pool = allowance.budget.bytes - self._idle_bytes
        return allowance.budget

    def take_turn(self, specs: Sequence[Spec]) -> None:
        """Waits until the GPU has room for this batch."""
        if self._semaphore:
            self._claimed_bytes = self._bytes_for(specs)
            self._semaphore.acquire(self._claimed_bytes)

    def fit_together(self, batches: Sequence[Sequence[Spec]]) -> bool:
        """Whether the stage could hold all of these at once, right now. It does not block."""
        if not (budget := self.options.budget):
            return True
        needed = sum(map(self._bytes_for, batches))
        if self._semaphore:
            return self._semaphore.has_room_for(needed)
        return needed - (len(batches) - 1) * budget.memory.weights <= budget.bytes

    def yield_turn(self, release_memory: Callable[[], None]) -> None:
        """Lets a waiting stage run between two steps, so that a decode never waits for a whole denoise."""
        if self._semaphore and self._semaphore.has_waiters():
            release_memory()
            self._semaphore.acquire(self._claimed_bytes)

    def end_turn(self) -> None:
        if self._semaphore:
            self._semaphore.release()

    def warm_up_turn(self) -> contextlib.AbstractContextManager[None]:
        """A turn for a stage that runs the default request while it loads."""
        return self.turn([self._default_spec]) if self._semaphore else contextlib.nullcontext()

    @contextlib.contextmanager
    def turn(self, specs: Sequence[Spec]) -> Iterator[None]:
        """A turn may begin while another is paused. Ask `fit_together` first, since it then cannot wait."""
        self._turns.append(claim := self._bytes_for(specs))
        try:
            if len(self._turns) == 1:
                self.take_turn(specs)
            else:
                self._claim_turns()
            yield
        finally:
            self._turns.remove(claim)
            self._claim_turns()

    def _claim_turns(self) -> None:
        if self._semaphore:
            self._semaphore.resize(sum(self._turns))

    def _bytes_for(self, specs: Sequence[Spec]) -> int:
        """What the batch adds to the memory of the idle stage."""
        options = self.options
        if not options.budget:
            return 0
        peak = options.budget.peak(specs[0], options.offload, options.vae_tiling, len(specs))
        return max(1, peak - self._idle_bytes)
