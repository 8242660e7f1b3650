"""The backend without Ray: one replica of each deployment, in this process, each on its own thread."""

import asyncio
import contextlib
import contextvars
import gc
import logging
import sys
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from deployments.backends.local_handle import LocalHandle
from deployments.backends.protocol import DeploymentState
from deployments.denoiser.coordinator import Coordinator
from deployments.denoiser.rank import SingleRank
from deployments.planning.hardware import Node, this_node
from deployments.planning.served_models import ServedModel
from deployments.planning.served_vlms import ServedVlm
from deployments.planning.service_plan import plan_service
from deployments.runtime.local_worker import LocalWorker
from deployments.runtime.metrics import Metric
from deployments.settings.service import Settings
from deployments.text_encoder import TextEncoder
from deployments.vae_decoder import VaeDecoder
from deployments.vlm import Vlm
from models.errors import SetupError


class LocalBackend:
    """Plans `settings` for this machine, as the service would for one with a single GPU."""

    dashboard_url: str | None = None
    http_host: str | None = None

    def __init__(self, settings: Settings) -> None:
        _check_one_process_suffices(settings)
        node = this_node()
        self._node = replace(node, gpus=min(1, node.gpus))
        placed, self.vlms = plan_service(settings, [self._node])
        self.models = [model for model, _ in placed]
        # There is no exporter. By name and label values: a gauge's last value, or else the sum so far.
        self.metrics: dict[tuple[str, ...], float] = defaultdict(float)
        self._stages = {
            setup.name: LocalHandle(setup.name, partial(self._create_stage, model, stage), self._loaded)
            for model in self.models
            for stage, setup in model.stages.items()
        }
        self._handles = self._stages | {
            vlm.deployment: LocalHandle(vlm.deployment, partial(_create_vlm, vlm), self._loaded)
            for vlm in self.vlms
        }

    @contextlib.asynccontextmanager
    async def running(self, *, wait: bool = False) -> AsyncIterator[None]:
        """Loads the stages in the background, and unloads them on exit. A VLM loads on first use.

        With `wait`, it returns only once they have loaded, and raises the error of the first that cannot.
        """
        with tempfile.TemporaryDirectory(prefix="reelserve-") as folder:
            self._shared_folder = Path(folder)
            self._loading = asyncio.create_task(self._load_stages(stop_on_failure=wait))
            try:
                if wait:
                    await self._loaded()
                yield
            finally:
                self._loading.cancel()
                await asyncio.gather(*(handle.close() for handle in self._handles.values()))
                gc.collect()  # torch modules with hooks refer to themselves, so only this frees the weights
                if torch := sys.modules.get("torch"):
                    torch.cuda.empty_cache()

    def handle(self, deployment: str) -> LocalHandle:
        return self._handles[deployment]

    async def states(self, deployments: Iterable[str], max_age_s: float) -> dict[str, DeploymentState]:
        states = {name: await self._handles[name].state() for name in deployments}
        for name in states.keys() & self._stages.keys():
            if states[name]["status"] == "idle":  # its turn to load has not come yet
                states[name]["status"] = "loading"
        return states

    def replicas(self, deployment: str) -> int:
        return 1

    async def nodes(self) -> list[Node]:
        return [self._node]

    def detached_context(self, route: str = "", request_id: str = "") -> contextvars.Context:
        return contextvars.Context()

    def record(self, metric: Metric, value: float = 1, **labels: str) -> None:
        key = (metric.name, *(labels[name] for name in metric.labels))
        self.metrics[key] = value if metric.kind == "gauge" else self.metrics[key] + value

    async def _load_stages(self, stop_on_failure: bool) -> None:
        for name, handle in self._stages.items():
            await handle.load()
            if stop_on_failure and handle.failure:
                raise handle.failure
            if handle.failure:
                logging.getLogger("ray.serve").error("%s failed to load", name, exc_info=handle.failure)

    async def _loaded(self) -> None:
        """No call starts earlier: it could hold GPU memory that a loading stage is waiting for."""
        await asyncio.shield(self._loading)

    async def _create_stage(self, model: ServedModel, stage: str, worker: LocalWorker) -> Any:
        worker.shared_folder = self._shared_folder
        setup = model.stages[stage]
        if stage == "denoiser":
            rank = SingleRank(worker)
            await rank.load(model.family, setup)
            return Coordinator(rank, self.detached_context, setup.paused_bytes)
        deployment = TextEncoder if stage == "text_encoder" else VaeDecoder
        return await worker.load(deployment, model.family, setup, worker)


async def _create_vlm(vlm: ServedVlm, worker: LocalWorker) -> Vlm:
    return await worker.load(Vlm, vlm, worker)


def _check_one_process_suffices(settings: Settings) -> None:
    fix = "or run the service on Ray with `reelserve up`"
    if settings.wait_for_resources:
        raise SetupError(f"wait_for_resources needs a cluster that can grow; remove it, {fix}")
    for model in settings.models:
        for key in (*model.parallel.degrees, "vae_parallel"):
            if getattr(model, key) > 1:
                raise SetupError(f"{key}: {getattr(model, key)} needs several processes; set it to 1, {fix}")
        if model.shard_weights:
            raise SetupError(f"shard_weights needs several processes; set it to false, {fix}")
    if len({model.deterministic for model in settings.models}) > 1:
        raise SetupError(f"deterministic applies to a whole process; give all models the same value, {fix}")
