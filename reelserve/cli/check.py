"""`reelserve check`: turns a config into the cases that models/check/ runs."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from models.parallel.layout import ParallelLayout
from reelserve.cli.console import Exit, Failure, Json, say, show, show_json
from reelserve.files import BadInput

if TYPE_CHECKING:
    from deployments.planning.hardware import Node
    from deployments.planning.served_models import ServedModel
    from deployments.planning.served_vlms import ServedVlm
    from deployments.settings.model import ModelSettings
    from deployments.settings.service import Settings
    from models.check.cases import ModelCase, RequestOverrides, VlmCase
    from models.check.report import ModelResult

# A model that fits only when several ranks divide it needs these to run on one.
FREE_TO_OFFLOAD = {"offload": "auto", "compile": False, "cuda_graphs": False}


def check(
    config: Annotated[Path | None, typer.Argument(help="A Serve config. Default: the packaged one.")] = None,
    model: Annotated[list[str] | None, typer.Option(help="Check only this model; may be repeated.")] = None,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Download no weights.")] = False,
    size: Annotated[
        str | None, typer.Option(help="WIDTHxHEIGHT. Default: the model's on a GPU, a small one on a CPU.")
    ] = None,
    frames: Annotated[int | None, typer.Option(help="Default: as for --size.")] = None,
    steps: Annotated[int | None, typer.Option(help="Default: 4, or the model's own if at most 8.")] = None,
    as_json: Json = False,
) -> None:
    """Test this machine, and run each model beside its stock pipeline."""
    from deployments.planning.cluster import cluster_nodes
    from models.check.cases import RequestOverrides
    from models.out_of_memory import use_expandable_segments
    from reelserve.config import read_config, settings_of

    use_expandable_segments()  # as the service does, and before CUDA starts
    overrides, settings, nodes = (
        RequestOverrides(size, frames, steps),
        settings_of(read_config(config)),
        cluster_nodes(),
    )
    with tempfile.TemporaryDirectory(prefix="reelserve-check-") as scratch:
        if random_weights:
            offline = [_offline(entry, nodes, Path(scratch)) for entry in settings.models]
            settings = settings.model_copy(update={"models": offline})
        refusal, cases = _cases(settings, nodes, overrides)
        names = [case.name for case in cases]
        if unknown := [name for name in model or () if name not in names]:
            raise BadInput(f"--model: the config has no {unknown[0]}; valid: {', '.join(names)}")

        from models.check.machine import check_machine
        from models.check.report import CheckReport, MachineResult, ModelResult
        from models.check.run import check_case

        report = CheckReport(check_machine())
        if refusal:
            report.machine.append(MachineResult("config", "failed", refusal))
        for case in (case for case in cases if not model or case.name in model):
            if isinstance(case, ModelResult):
                report.models.append(case)
            else:
                report.models.append(check_case(case, random_weights=random_weights, log=say))
    if as_json:
        show_json(report.to_json())
    else:
        show(report.to_text())
    if report.failed:
        raise Failure(f"failed: {', '.join(report.failed)}", Exit.FAILED)


def _offline(entry: ModelSettings, nodes: Sequence[Node], scratch: Path) -> ModelSettings:
    """The default model's config files are built in, so a first check needs no network."""
    from models.check import released_wan

    if entry.revision:
        return entry
    on_gpu = any(node.gpus for node in nodes)
    source = released_wan.HUB_ID if entry.source == "auto" and on_gpu else entry.source
    return entry.model_copy(update={"source": released_wan.offline_source(source, scratch)})


def _cases(
    settings: Settings, nodes: Sequence[Node], overrides: RequestOverrides
) -> tuple[str | None, list[ModelCase | VlmCase | ModelResult]]:
    """Why the service would not start here, if so, and the cases. A model that fails to open is a result."""
    from deployments.planning.service_plan import plan_service
    from models.check.report import ModelResult, describe_error
    from models.errors import Refused, SetupError

    refusal, planned, vlms = None, None, None
    if not settings.wait_for_resources:  # otherwise the config is for machines that are yet to come
        try:
            served, vlms = plan_service(settings, nodes)
            planned = [model for model, _ in served]
        except SetupError as error:
            refusal = f"the service would not start here: {describe_error(error)}"
    cases: list[ModelCase | VlmCase | ModelResult] = []
    for index, entry in enumerate(settings.models):
        name = planned[index].name if planned else entry.name or Path(entry.source).name
        try:
            whole = planned and entry.parallel.ranks * entry.vae_parallel == 1
            model = planned[index] if planned and whole else _alone(settings, entry, nodes)
            cases.append(_model_case(model, entry, overrides))
        except (SetupError, Refused) as error:
            cases.append(ModelResult(name, failures=[describe_error(error)]))
    return refusal, [*cases, *_vlm_cases(settings, vlms, nodes)]


def _alone(settings: Settings, entry: ModelSettings, nodes: Sequence[Node]) -> ServedModel:
    """The model as it would be served on one rank, with this machine to itself."""
    from deployments.planning.service_plan import plan_service
    from models.memory.plan import DoesNotFit

    def planned(keys: dict[str, Any]) -> ServedModel:
        changes = {"models": [entry.model_copy(update=keys)], "vlm": [], "wait_for_resources": False}
        [(model, _)], _ = plan_service(settings.model_copy(update=changes), nodes)
        return model

    defaults = {
        key: value for key, value in entry.defaults.items() if key not in ("enhance_prompt", "best_of")
    }
    one_rank = {**ParallelLayout().as_settings(), "vae_parallel": 1, "defaults": defaults}
    if not any(node.gpus for node in nodes):
        one_rank["gpus"] = None
    try:
        return planned(one_rank)
    except DoesNotFit:
        if entry.parallel.ranks == 1:
            raise
        return planned(one_rank | FREE_TO_OFFLOAD)


def _model_case(model: ServedModel, entry: ModelSettings, overrides: RequestOverrides) -> ModelCase:
    from deployments.generation.resolve import resolve
    from deployments.generation.tasks import placeholder_inputs
    from models.check.cases import PROMPT, ModelCase, request_for

    default = resolve(model, {"prompt": PROMPT} | placeholder_inputs(model.card, model.card.tasks[0])).spec
    spec = request_for(model.family, default, model.stage_options["denoiser"].device, overrides)
    notes = [model.reason] if model.reason else []
    if (ranks := entry.parallel.ranks) > 1:
        notes.append(f"the config gives it {ranks} ranks; it was checked on one, with the plan for one")
    if any(getattr(model.settings, key) != getattr(entry, key) for key in FREE_TO_OFFLOAD):
        notes.append("it does not fit one GPU as configured, so it was checked offloaded and uncompiled")
    if entry.vae_parallel > 1:
        notes.append(f"the config decodes in {entry.vae_parallel} parts; it was checked in one")
    if default.acceleration != spec.acceleration:
        notes.append(f"acceleration: {default.acceleration} is lossy, so it was checked with exact")
    if default.two_stage:
        notes.append("diffusers has no pipeline with two stages, so it was checked with one")
    return ModelCase(model.name, model.family, model.stage_options, spec, notes)


def _vlm_cases(
    settings: Settings, planned: Sequence[ServedVlm] | None, nodes: Sequence[Node]
) -> Iterator[VlmCase]:
    from deployments.planning.served_vlms import CPU_MODEL
    from models.check.cases import VlmCase

    for index, entry in enumerate(settings.vlm):
        if entry.url:  # it has no weights here to compare
            continue
        if planned:
            name, source, on_gpu = planned[index].name, planned[index].source, planned[index].gpus > 0
        else:
            source = CPU_MODEL if entry.source == "auto" else entry.source
            name, on_gpu = entry.name or Path(source).name, entry.gpus != 0 and any(n.gpus for n in nodes)
        chosen = entry.source == "auto"
        yield VlmCase(name, source, on_gpu, entry.revision, entry.dtype, entry.trust_remote_code, chosen)
