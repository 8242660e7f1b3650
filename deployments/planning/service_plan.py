"""Plans a whole config for some hardware: models, GPU shares and memory. It needs neither Ray nor weights."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from deployments.generation.resolve import check_defaults
from deployments.planning.hardware import Node
from deployments.planning.memory import PlacedModels, describe_choices, plan_memory
from deployments.planning.placement import plan
from deployments.planning.served_models import ServedModel, open_models
from deployments.planning.served_vlms import ServedVlm, open_vlms
from deployments.planning.sharding import check_sharding
from deployments.settings.model import GpuShares, check_gpu_settings, check_settings
from deployments.settings.service import Settings
from deployments.settings.vlm import VlmSettings
from models.errors import SetupError
from models.memory.estimate import check_components
from models.memory.plan import OFFLOAD_MODES, DoesNotFit

ServicePlan = tuple[PlacedModels, list[ServedVlm]]


def plan_service(settings: Settings, nodes: Sequence[Node] | None) -> ServicePlan:
    """`nodes` is None with `wait_for_resources`. Raises `SetupError` if the config cannot start."""
    models = open_models(settings.models, nodes)
    models = _with_auto_sharding(models, settings.vlm, nodes)
    try:
        served, vlms = _with_room_for_vlms(models, settings.vlm, nodes)
    except DoesNotFit as error:
        raise type(error)(f"{error}. {_advice(models, settings.vlm, nodes)}") from None
    fault = _gpu_fault(nodes)
    return [(_explained(model, fault), placed) for model, placed in served], vlms


def plan_models(
    models: Sequence[ServedModel], vlms: Sequence[VlmSettings], nodes: Sequence[Node] | None
) -> ServicePlan:
    """The same plan for models that are already open, without the slow search for advice if it fails."""
    return _with_room_for_vlms(_with_auto_sharding(models, vlms, nodes), vlms, nodes)


def _with_auto_sharding(
    models: Sequence[ServedModel], vlms: Sequence[VlmSettings], nodes: Sequence[Node] | None
) -> list[ServedModel]:
    """Resolves `shard_weights: auto`: on where a model would otherwise be refused, or be offloaded more."""
    auto = [index for index, model in enumerate(models) if model.settings.shard_weights is None]
    if auto and nodes is None:
        raise SetupError(
            "shard_weights: auto goes by the GPUs present now, so with wait_for_resources choose"
        )

    def offload(candidates: Sequence[ServedModel]) -> float:
        try:
            served, _ = _with_room_for_vlms(candidates, vlms, nodes)
        except SetupError:
            return math.inf
        return sum(OFFLOAD_MODES.index(model.stage_options["denoiser"].offload) for model, _ in served)

    chosen = [_changed(m, {"shard_weights": True}) if i in auto else m for i, m in enumerate(models)]
    for index in auto:
        whole = [*chosen[:index], _changed(models[index], {"shard_weights": False}), *chosen[index + 1 :]]
        if not chosen[index].settings.shard_weights or offload(whole) <= offload(chosen):
            chosen = whole
        else:
            reasons = (
                models[index].reason,
                "auto chose shard_weights, without which the denoiser does not fit",
            )
            chosen[index] = replace(chosen[index], reason="; ".join(filter(None, reasons)))
    return chosen


def _place(
    models: Sequence[ServedModel],
    configured: Sequence[VlmSettings],
    nodes: Sequence[Node] | None,
    *,
    small_vlm: bool = False,
) -> ServicePlan:
    real_gpus = _gpu_fault(nodes) is None
    shares = plan([(model.settings, model.card) for model in models], nodes, len(configured))
    vlms = open_vlms(
        configured, nodes, shares, [model.name for model in models], real_gpus=real_gpus, small=small_vlm
    )
    served = []
    for model, placed in zip(models, shares.models, strict=True):
        model = replace(model, dtype=model.load_options(real_gpus and placed.denoiser > 0, nodes).dtype)
        check_defaults(model, has_vlm=bool(configured))
        check_gpu_settings(model.settings, on_gpu=placed.denoiser > 0)
        served.append((model, placed))
    try:
        return plan_memory(served, vlms, nodes, real_gpus=real_gpus)
    except DoesNotFit:
        if not real_gpus and any(map(_wants_a_gpu, models)):  # then the unusable GPU is the real cause
            raise _unusable(_gpu_fault(nodes)) from None
        raise


def _with_room_for_vlms(
    models: Sequence[ServedModel], configured: Sequence[VlmSettings], nodes: Sequence[Node] | None
) -> ServicePlan:
    """The models come first. A VLM that `auto` chose shrinks, or goes to the CPU, if it would slow one down.

    One that the user named goes to the CPU only if nothing fits otherwise, and only under `gpus: auto`.
    """

    def on_cpu(vlm: VlmSettings) -> VlmSettings:
        return vlm if vlm.gpus is not None else vlm.model_copy(update={"gpus": 0})

    ours_on_cpu = [on_cpu(vlm) if vlm.source == "auto" else vlm for vlm in configured]
    plans = []
    for vlms, small in ((configured, False), (configured, True), (ours_on_cpu, False)):
        with contextlib.suppress(DoesNotFit):
            plans.append(_place(models, vlms, nodes, small_vlm=small))
            if _slowdown(plans[-1]) == (0, 0):
                break
    if plans:
        return min(plans, key=_slowdown)
    return _place(models, [on_cpu(vlm) for vlm in configured], nodes)


def _slowdown(service_plan: ServicePlan) -> tuple[int, int]:
    """A sort key, fastest plan first: less tiling and offload, then more room for resident blocks."""
    savings = resident_room = 0
    for model, _ in service_plan[0]:
        for stage, setup in model.stages.items():
            if allowance := setup.allowance():
                savings += allowance.choice.tiled
                if stage == "denoiser":
                    savings += OFFLOAD_MODES.index(allowance.choice.offload)
                    resident_room += allowance.budget.bytes * (allowance.choice.offload == "sequential")
    return savings, -resident_room


def _advice(models: Sequence[ServedModel], vlms: Sequence[VlmSettings], nodes: Sequence[Node] | None) -> str:
    """Suggests settings that would make the config fit, found by planning again with each, then with all."""

    def fits(changed: Sequence[ServedModel], with_vlms: Sequence[VlmSettings] = vlms) -> bool:
        try:
            _with_room_for_vlms(changed, with_vlms, nodes)
        except SetupError:
            return False
        return True

    remedies = list(_remedies(models))
    enough = [name for name, change in remedies if fits([_changed(model, change) for model in models])]
    enough += itertools.islice((name for name, model in _with_sharding(models) if fits([model])), 1)
    enough += ["vlm: null"] if vlms and fits(models, []) else []
    if enough:
        return f"It would fit with {', or with '.join(enough)}"
    together = list(models)
    names: list[str] = []
    for name, change in remedies:
        changed = [_changed(model, change) for model in together]
        if [model.settings for model in changed] != [model.settings for model in together]:
            together, names = changed, [*names, name]
            if fits(together):
                return f"It would fit with all of {' and '.join(names)}"
    return "Set a smaller size or fewer frames in `defaults`, or use a smaller model or a larger machine"


def _remedies(models: Sequence[ServedModel]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "offload: auto", {"offload": "auto"}
    yield "vae_tiling: auto", {"vae_tiling": None}
    yield "compile: auto", {"compile": None}
    if any(model.load_options(on_gpu=True).dtype == "fp32" for model in models):
        yield "dtype: auto", {"dtype": "auto"}
    else:
        yield "dtype: bf16", {"dtype": "bf16"}
    yield "shard_weights: true", {"shard_weights": True}
    yield "quant: fp8", {"quant": "fp8"}
    if len(models) == 1:
        (model,) = models
        shares = (model.settings.gpus or GpuShares()).model_copy(update={"text_encoder": 0})
        yield "gpus.text_encoder: 0", {"gpus": shares}
        for degree in [d for d in model.card.sequence_degrees if d > model.settings.sequence_parallel][:4]:
            yield f"sequence_parallel: {degree}", {"sequence_parallel": degree}


def _with_sharding(models: Sequence[ServedModel]) -> Iterator[tuple[str, ServedModel]]:
    """A lone model of one rank needs more ranks to shard over. The fewest come first."""
    if len(models) > 1 or models[0].settings.parallel.ranks > 1:
        return
    (model,) = models
    for ranks in range(2, 9):
        change: dict[str, Any] = {"shard_weights": ranks}
        if model.card.splits_tokens:
            key = "sequence_parallel" if ranks in model.card.sequence_degrees else "ring_parallel"
            change = {key: ranks, "shard_weights": True}
        if (changed := _changed(model, change)) is not model:
            yield " and ".join(f"{key}: {str(value).lower()}" for key, value in change.items()), changed


def _changed(model: ServedModel, change: dict[str, Any]) -> ServedModel:
    """The model with `change` applied, unless its family or its other settings rule that out."""
    settings = model.settings.model_copy(update=change)
    try:
        check_settings(settings, model.card)
        check_sharding(settings, model.family)
        check_components(model.family, replace(model, settings=settings).load_options(on_gpu=False))
    except SetupError:
        return model
    return replace(model, settings=settings)


def _gpu_fault(nodes: Sequence[Node] | None) -> str | None:
    """Why the cluster's GPUs cannot be used. Nodes without GPUs count only if no node has any."""
    with_gpus = [node for node in nodes or () if node.gpus]
    return next((node.gpu_fault for node in with_gpus or nodes or () if node.gpu_fault), None)


def _wants_a_gpu(model: ServedModel) -> bool:
    return getattr(model.settings.gpus, "denoiser", None) != 0


def _unusable(fault: str | None) -> SetupError:
    return SetupError(
        f"{fault}. To run on the CPU, set gpus: {{text_encoder: 0, denoiser: 0, vae_decoder: 0}}"
    )


def _explained(model: ServedModel, fault: str | None) -> ServedModel:
    """The model, with the choices of `auto` added to its `reason`."""
    reasons = [model.reason, describe_choices(model.stages)]
    if fault and _wants_a_gpu(model):
        if not model.stages["denoiser"].may_use_cpu:
            raise _unusable(fault)
        reasons.append(f"{model.name} runs on the CPU because {fault}")
    if model.settings.dtype == "auto" and model.dtype == "fp16" != model.card.dtype:
        reasons.append("auto chose dtype: fp16 because GPUs before Ampere have no bf16")
    return replace(model, reason="; ".join(filter(None, reasons)) or None)
