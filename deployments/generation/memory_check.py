"""Refuses a request that its model's stages have no memory for, before it queues."""

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from deployments.planning.hardware import Node, smallest_gpu_bytes
from deployments.planning.served_models import ServedModel
from models.errors import Refused
from models.memory.plan import DoesNotFit
from models.memory.stage import GIB
from models.spec import Spec

ASK_AGAIN_S = 10


def check_memory(model: ServedModel, spec: Spec) -> None:
    for stage, options in model.stage_options.items():
        budget = options.budget
        if budget is None or budget.fits(spec, options.offload, options.vae_tiling):
            continue
        needed = budget.min_bytes(spec, options.offload, options.vae_tiling)
        remedies = ["ask for a smaller size or fewer frames"]
        if any(condition.role == "reference_images" for condition in spec.conditions):
            remedies.append("send fewer reference pictures")
        if options.vae_tiling is False and budget.fits(spec, options.offload, None):
            remedies.append("configure vae_tiling: auto")
        if options.device == "cuda" and budget.fits(spec, "sequential", options.vae_tiling):
            remedies.append("configure offload: sequential")
        raise Refused(
            f"{spec.width}x{spec.height} with {spec.num_frames} frames needs {needed / GIB:.1f} GiB in the "
            f"{stage} of {model.name}, which has {budget.bytes / GIB:.1f}; {', or '.join(remedies)}"
        )


class GpuWatcher:
    """With `wait_for_resources` the builder saw no GPU, so the ingress learns their size later."""

    def __init__(self, models: Sequence[ServedModel], nodes: Callable[[], Awaitable[list[Node]]]) -> None:
        setups = [setup for model in models for setup in model.stages.values()]
        self._waiting = any(s.options.device == "cuda" and s.memory and not s.gpu_bytes for s in setups)
        self._asked = -math.inf
        self._models, self._nodes = models, nodes

    async def update_plans(self) -> None:
        """Completes the models' plans, once the cluster has a GPU."""
        if not self._waiting or time.monotonic() - self._asked < ASK_AGAIN_S:
            return
        self._asked = time.monotonic()
        nodes = await self._nodes()
        self._waiting = not any(node.gpus for node in nodes)
        gpu_bytes = smallest_gpu_bytes(nodes)
        for model in self._models if gpu_bytes else ():
            fewest = min(node.gpus for node in nodes if node.gpus)
            stages = {
                stage: replace(setup.on_node_with(fewest), gpu_bytes=gpu_bytes)
                for stage, setup in model.stages.items()
            }
            try:
                model.plan_for(stages)
            except DoesNotFit:  # the stages fail to start with this message, and /health reports it
                return
