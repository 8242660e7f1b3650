"""Sets a stage up on its GPU, and makes it take turns with the other stages there when memory is short."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from deployments.planning.hardware import NO_DRIVER, smallest_gpu_bytes, this_node
from deployments.planning.stage_setup import StageSetup
from deployments.runtime.host import Host
from models.errors import SetupError
from models.memory.fit import without_auto
from models.memory.turns import GpuTurns
from models.spec import Spec

logger = logging.getLogger("ray.serve")


class StageProcess:
    """Create it before CUDA starts. `options` are the stage's load options, with `auto` resolved.

    The methods block, so call them on the host's thread.
    """

    def __init__(self, setup: StageSetup, host: Host, *, is_rank: bool = False) -> None:
        self.options = without_auto(setup.options)
        self._turns: GpuTurns | None = None
        self._idle_bytes = self._claimed_bytes = 0
        if setup.options.device == "cpu":
            return
        # A rank stays on the GPU that Ray gave it. The memory plan holds for whichever one that is.
        replica = 0 if is_rank else host.replica_index(setup.name)
        gpu = host.select_gpu(setup.gpu_offsets[replica % len(setup.gpu_offsets)])
        node = this_node()
        if not node.gpus:
            if not setup.may_use_cpu:
                raise SetupError(node.gpu_fault or NO_DRIVER)
            logger.warning("Using the CPU, because %s", node.gpu_fault or NO_DRIVER)
            self.options = replace(self.options, device="cpu")
            return
        allowance = setup.allowance(smallest_gpu_bytes([node]), extra=replica >= len(setup.gpu_offsets))
        if allowance:
            self.options, self._idle_bytes = allowance.apply(setup.options), allowance.idle
            self._default_spec = setup.plan.demands[setup.name].spec
            self._turns = GpuTurns(host.shared_folder / f"gpu-{gpu}", allowance.budget.bytes - allowance.idle)
        logger.info("%s is on GPU %s with offload: %s", setup.name, gpu, self.options.offload)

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
