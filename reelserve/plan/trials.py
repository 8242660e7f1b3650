"""Tries a parallel layout as the service would start it, and times the ways in which it fits."""

import bisect
import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from deployments.planning.hardware import Node, smallest_gpu_bytes
from deployments.planning.memory import default_spec
from deployments.planning.served_models import ServedModel, deployment_names, open_models
from deployments.planning.service_plan import plan_models
from deployments.settings.model import GpuShares
from deployments.settings.vlm import VlmSettings
from models.cost.timing import Speeds, WeightTraffic, step_time
from models.cost.traffic import gathered_bytes
from models.cost.work import Step
from models.errors import SetupError
from models.families.protocol import Family
from models.memory.plan import DoesNotFit
from models.parallel.layout import ParallelLayout
from reelserve.config import Config, settings_of
from reelserve.plan import arrange, deployment_blocks
from reelserve.plan.candidates import (
    BESIDE_RANKS,
    SMALL_SHARE,
    most_replicas,
    packed,
    with_replicas,
    with_sharding,
)
from reelserve.plan.layout import Layout
from reelserve.plan.suggestions import Suggestion

HOUR_S = 3600


def open_without_layouts(config: Config, hardware: Sequence[Node]) -> list[ServedModel]:
    """The config's models on one rank each, so that a layout which is to be replaced cannot be refused."""
    settings, keys = settings_of(config), ParallelLayout().as_settings()
    models = [model.model_copy(update=keys) for model in settings.models]
    return open_models(models, None if settings.wait_for_resources else hardware)


class Trials:
    """For one of a config's models. All keys but its layout, its shares and its replicas stay as they are."""

    def __init__(
        self,
        config: Config,
        models: Sequence[ServedModel],
        model: ServedModel,
        hardware: Sequence[Node],
        step: Step,
        speeds: Speeds,
    ) -> None:
        self.gpus = [node.gpus for node in hardware if node.gpus]
        self._settings, self._blocks = settings_of(config), deployment_blocks(config)
        self._model, self._index, self._spec = model, models.index(model), default_spec(model)
        self._hardware, self._step, self._speeds = hardware, step, speeds
        self._name = deployment_names(model.name, len(models))["denoiser"]
        self._families = [_remembering(each.family) for each in models]
        self._tried: dict[ParallelLayout, list[Suggestion]] = {}
        self._refusals: list[tuple[ParallelLayout, SetupError]] = []

    def at_best(self, layout: ParallelLayout) -> tuple[float, int]:
        """The wait and the number of replicas if memory is no limit."""
        time = step_time(self._step, layout, self._speeds, packed(layout, self.gpus))
        return time.seconds * self._spec.steps, most_replicas(layout, self.gpus)

    def fitting(self, layout: ParallelLayout) -> list[Suggestion]:
        """The ways to run these degrees. Sharding only slows a denoiser that stays on its GPUs without it."""
        if layout not in self._tried:
            found = self._tried[layout] = []
            for variant in (layout, *with_sharding(layout, self._model.card, self.gpus)):
                found += (latest := self._with_each_share(variant))
                if latest and all(each.offload["denoiser"] == "none" for each in latest):
                    break
        return self._tried[layout]

    def why_not(self) -> str:
        """The refusal of the fastest layout that failed for memory, sharded if it can be."""
        layout, error = max(self._refusals, key=lambda r: (isinstance(r[1], DoesNotFit), r[0].shard_weights))
        keys = [f"{key}: {n}".lower() for key, n in layout.as_settings().items() if n is True or n > 1]
        return f"With {', '.join(keys) or 'one rank'}: {error}"

    def _with_each_share(self, layout: ParallelLayout) -> list[Suggestion]:
        """`gpus: auto` keeps whole GPUs for the small stages, where one more replica might have gone."""
        usual, beside = self._try(layout, None), None
        if usual and usual.replicas < most_replicas(layout, self.gpus) and self._model.settings.gpus is None:
            beside = self._try(layout, BESIDE_RANKS)
        return [each for each in (usual, beside) if each]

    def _try(self, layout: ParallelLayout, shares: GpuShares | None) -> Suggestion | None:
        keys: dict[str, Any] = {**layout.as_settings(), **({"gpus": shares} if shares else {})}
        vlm_keys = {"gpus": SMALL_SHARE} if shares and any(map(_has_auto_share, self._settings.vlm)) else {}
        try:
            model, placed = self._place(keys, vlm_keys, most_replicas(layout, self.gpus))
        except SetupError as error:
            self._refusals.append((layout, error))
            return None
        ranks = [process for process in placed.processes if process.deployment == self._name]
        node_of = {gpu.name: gpu.node for gpu in placed.gpus}
        nodes = [node_of[process.device or ""] for process in ranks]
        replicas = [sorted(nodes[at : at + layout.ranks]) for at in range(0, len(nodes), layout.ranks)]
        weights, uploaded_once = self._weight_traffic(model)
        times = (step_time(self._step, layout, self._speeds, replica, weights) for replica in replicas)
        slowest = max(times, key=lambda time: time.seconds)
        wait = slowest.seconds * self._spec.steps + uploaded_once / 1e9 / self._speeds.host_link
        offload = {process.deployment: process.offload for process in placed.processes}
        on_host: defaultdict[str, float] = defaultdict(float)
        for process in placed.processes:  # one on the CPU counts as on the first node
            on_host[node_of.get(process.device or "", self._hardware[0].id)] += process.host_gib or 0
        return Suggestion(
            keys=keys | ({"gpus": shares.model_dump()} if shares else {}),
            vlm_keys=vlm_keys,
            deployment=self._block(len(replicas)),
            ranks=layout.ranks,
            replicas=len(replicas),
            offload={stage: offload[setup.name] for stage, setup in model.stages.items()},
            peak_gib=ranks[0].peak_gib,
            host_gib=round(max(on_host.values()), 3),
            step=slowest,
            wait_seconds=wait,
            per_hour=HOUR_S * len(replicas) / wait,
        )

    def _place(self, keys: dict[str, Any], vlm_keys: dict[str, Any], most: int) -> tuple[ServedModel, Layout]:
        """Plans the config with these keys, and with as many replicas as fit. Raises `SetupError`."""
        entries = list(self._settings.models)
        entries[self._index] = entries[self._index].model_copy(update=keys)
        vlms = [
            vlm.model_copy(update=vlm_keys) if _has_auto_share(vlm) else vlm for vlm in self._settings.vlm
        ]
        nodes = None if self._settings.wait_for_resources else self._hardware
        opened = zip(open_models(entries, nodes), self._families, strict=True)
        served, _ = planned = plan_models([replace(m, family=family) for m, family in opened], vlms, nodes)

        @cache
        def arranged(replicas: int) -> Layout:
            blocks = self._blocks | {self._name: self._block(replicas)}
            return arrange(self._settings, planned, blocks, self._hardware)

        if not (count := _most_that(lambda replicas: not self._obstacles(arranged(replicas)), most)):
            raise SetupError("; ".join(self._obstacles(arranged(1))))
        return served[self._index][0], arranged(count)

    def _block(self, replicas: int) -> dict[str, Any]:
        return with_replicas(self._blocks.get(self._name, {"name": self._name}), replicas)

    def _obstacles(self, placed: Layout) -> list[str]:
        """Beyond the plan's problems: processes that wait for more nodes, and replicas that share a GPU."""
        waiting = [f"no GPU has room for {each.name}" for each in placed.processes if each.device is None]
        devices = [each.device for each in placed.processes if each.deployment == self._name]
        return (
            placed.problems or waiting or ["replicas would share a GPU"] * (len(set(devices)) < len(devices))
        )

    def _weight_traffic(self, model: ServedModel) -> tuple[WeightTraffic, int]:
        """What moves in each step, and the bytes that offload uploads once for a request."""
        setup = model.stages["denoiser"]
        options, memory = setup.load_options(smallest_gpu_bytes(self._hardware)), setup.memory
        if memory is None:
            return WeightTraffic(), 0
        running = max(memory.modules, key=lambda module: module.in_blocks)  # of two experts, a step runs one
        gathered = gathered_bytes(self._step, model.layout, running.gathered)
        streamed = 0
        if options.offload == "sequential" and options.budget:
            streamed = max(0, running.in_blocks - options.budget.spare_bytes(self._spec))
        stays = options.offload == "none" or (len(memory.modules) == 1 and not options.shares_gpu)
        once = 0 if stays else sum(max(0, module.total - streamed) for module in memory.modules)
        return WeightTraffic(gathered, streamed * self._step.passes(model.layout), running.mapped), once


def _has_auto_share(vlm: VlmSettings) -> bool:
    return vlm.gpus is None and not vlm.url


def _most_that(holds: Callable[[int], bool], limit: int) -> int:
    """The largest count up to `limit` for which `holds` is true, or 0."""
    if holds(limit):
        return limit
    return bisect.bisect_left(range(1, limit), True, key=lambda count: not holds(count))


def _remembering(family: Family) -> Family:
    """A copy that makes each memory estimate only once, since many layouts share one."""
    copied, known = copy.copy(family), {}

    def memory(*arguments: Any) -> Any:
        if (key := repr(arguments)) not in known:
            known[key] = family.memory(*arguments)
        return known[key]

    vars(copied)["memory"] = memory
    return copied
