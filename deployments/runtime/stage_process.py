"""Sets a stage up on its GPU, and makes it take turns with the other stages there when memory is short."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from deployments.planning.hardware import NO_DRIVER, smallest_gpu_bytes, this_node
from deployments.planning.stage_setup import StageSetup
from deployments.runtime.host import Host
from models.errors import SetupError
from models.memory.fit import without_auto
from models.memory.stage import Budget
from models.memory.turns import GpuTurns
from models.spec import Spec

logger = logging.getLogger("ray.serve")


class StageProcess:
    """Create it before CUDA starts. `options` are the stage's load options, with `auto` resolved.

    The methods block, so call them on the host's thread.
    """

    def __init__(self, setup: StageSetup, host: Host, *, is_rank: bool = False) -> None:
        self._turns: GpuTurns | None = None
        self._idle_bytes = self._claimed_bytes = self._index = 0
        if setup.options.device == "cuda":
            setup = setup.on_node_with(host.gpu_count()).with_share(host.gpu_share(setup.share))
        self._setup, self._host, self.options = setup, host, without_auto(setup.options)
        if setup.options.device == "cpu":
            return
        if not is_rank or setup.share <= 0.5:  # a larger share keeps every other rank off its GPU
            self._index = next(i for i in itertools.count() if host.claim_replica_index(setup.name, i))
        gpu = host.select_gpu(setup.gpu_offsets[self._index % len(setup.gpu_offsets)])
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
            self._turns = GpuTurns(host.shared_folder / f"gpu-{gpu}", allowance.budget.bytes - allowance.idle)
        logger.info("%s is on GPU %s with offload: %s", setup.name, gpu, self.options.offload)

    def succeed_planned_replica(self) -> Budget | None:
        """A replacement that started while the old replica was draining takes over its budget afterwards."""
        planned = len(self._setup.gpu_offsets)
        if not self._turns or self._index < planned:
            return None
        if not self._host.claim_replica_index(self._setup.name, self._index % planned):
            return None
        self._index %= planned
        allowance = self._setup.allowance(self._gpu_bytes)
        assert allowance
        self.options = replace(self.options, budget=allowance.budget)
        self._turns.pool = allowance.budget.bytes - self._idle_bytes
        return allowance.budget

    def take_turn(self, specs: Sequence[Spec]) -> None:
        """Waits until the GPU has room for this batch."""
        options = self.options
        if self._turns and options.budget:
            peak = options.budget.peak(specs[0], options.offload, options.vae_tiling, len(specs))
            self._claimed_bytes = peak - self._idle_bytes
            self._turns.take(self._claimed_bytes)

    def yield_turn(self, release_memory: Callable[[], None]) -> None:
        """Lets a waiting stage run between two steps, so that a decode never waits for a whole denoise."""
        if self._turns and self._turns.someone_waits():
            release_memory()
            self._turns.take(self._claimed_bytes)

    def end_turn(self) -> None:
        if self._turns:
            self._turns.leave()

    def warm_up_turn(self) -> contextlib.AbstractContextManager[None]:
        """A turn for a stage that runs the default request while it loads."""
        return self.turn([self._default_spec]) if self._turns else contextlib.nullcontext()

    @contextlib.contextmanager
    def turn(self, specs: Sequence[Spec]) -> Iterator[None]:
        self.take_turn(specs)
        try:
            yield
        finally:
            self.end_turn()
