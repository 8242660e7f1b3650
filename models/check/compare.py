"""Checks one diffusion model: runs our engines, then the stock pipeline, and compares their outputs.

The two are never in memory together.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from models.check import tolerances
from models.check.cases import ModelCase, small_request
from models.check.inputs import inputs_for
from models.check.measuring import free_host_bytes
from models.check.report import ModelResult, StageResult, describe_error
from models.check.run_engines import EngineRuns, run_engines
from models.check.run_stock import StockRuns, run_stock
from models.check.stock_classes import stock_class
from models.memory.plan import STAGES
from models.memory.stage import GIB
from models.spec import Spec

# The estimates are accurate to 20%, and leave out the workspaces of cuBLAS and cuDNN.
PLAN_TOLERANCE, WORKSPACE_BYTES = 1.2, GIB // 4
# Sampling amplifies rounding by chance: on a single seed, either side may have twice the error of the other.
SEEDS = 4
REPORTED_SETTINGS = ("device", "dtype", "vae_dtype", "attention", "compile", "quant", "vae_tiling")


def check_model(case: ModelCase, result: ModelResult, log: Callable[[str], None]) -> None:
    """Fills in `result` as it goes, so that earlier measurements survive a failure."""
    spec, has_stock = case.spec, stock_class(case.family, case.spec.task) is not None
    result.settings |= {"size": _size(spec), "steps": spec.steps}
    exact = all(options.dtype == "fp32" for options in case.stage_options.values())
    exact = exact and case.stage_options["vae_decoder"].vae_dtype in (None, "fp32")
    small = small_request(case.family, spec, case.options.device)
    samples = [] if exact or not has_stock else [small.item(k) for k in range(SEEDS)]
    specs = [spec, *(sample for sample in samples if sample != spec)]
    with _without_tf32() if exact else contextlib.nullcontext():
        log(f"{case.name}: running our stages at {_size(spec)}")
        ours = run_engines(case, specs)
        result.settings |= {key: ours.effective[0].get(key) for key in REPORTED_SETTINGS}
        result.stages = [_stage_result(case, ours, stage, result) for stage in STAGES]
        if not has_stock:
            result.notes.append("diffusers has no pipeline for this model, so it ran alone")
            return
        log(f"{case.name}: running the stock pipeline")
        if (stock := _try_stock(case, specs, ours, result, float32=False)) is None:
            return
    _add_stock_times(ours, stock, result)
    if exact:
        result.errors = tolerances.float32_errors(
            ours.runs[0], stock.runs[0], same_tiles=not stock.forced_tiles
        )
        return
    result.errors = tolerances.direct_errors(ours.runs[0], stock.runs[0])
    log(f"{case.name}: running the stock pipeline in float32 at {_size(small)}")
    with _without_tf32():
        effective = ours.effective[-SEEDS:]
        truth = _try_stock(case, samples, replace(ours, effective=effective), result, float32=True)
    if truth:
        runs = ours.runs[-SEEDS:], stock.runs[-SEEDS:], truth.runs
        result.errors += tolerances.half_precision_errors(*runs, f"float32, {_size(small)}")


def _try_stock(
    case: ModelCase, specs: list[Spec], ours: EngineRuns, result: ModelResult, float32: bool
) -> StockRuns | None:
    """None, with a warning, if the stock pipeline cannot run here: that is not the service's fault."""
    name = "the float32 reference" if float32 else "the stock pipeline"
    needed = sum(
        case.family.weight_bytes(s, 1, "fp32" if float32 else case.options.dtype) or 0 for s in STAGES
    )
    if needed > (free := free_host_bytes()):  # loading it would get this process killed
        result.warnings.append(
            f"not compared with {name}: it needs {needed / GIB:.1f} GiB of host memory, "
            f"and {free / GIB:.1f} is free"
        )
        return None
    try:
        return run_stock(case, specs, ours.effective, float32=float32)
    except Exception as error:
        result.warnings.append(f"not compared with {name}, which failed: {describe_error(error)}")
        return None


def _stage_result(case: ModelCase, ours: EngineRuns, stage: str, result: ModelResult) -> StageResult:
    options, peak = case.stage_options[stage], ours.peak_bytes[stage]
    budget, planned = options.budget, None
    if budget and options.device == "cuda":
        spec = inputs_for(case.family.card, case.spec).described_in(case.spec)
        planned = budget.peak(spec, options.offload, options.vae_tiling)
        if peak > PLAN_TOLERANCE * planned + WORKSPACE_BYTES:
            line = f"the {stage} took {peak / GIB:.1f} GiB where {planned / GIB:.1f} were planned"
            if peak > budget.bytes:
                result.failures.append(f"{line}, and has only {budget.bytes / GIB:.1f} in the service")
            else:
                result.warnings.append(f"{line}, so larger requests may be accepted and not fit")
    return StageResult(stage, ours.seconds[stage], None, peak, planned, options.offload)


def _add_stock_times(ours: EngineRuns, stock: StockRuns, result: ModelResult) -> None:
    seconds = stock.runs[0].seconds
    if ours.effective[0].get("split") == "whole":  # our denoiser runs the whole pipeline
        seconds = {"denoiser": sum(seconds.values())}
    result.stages = [replace(stage, stock_seconds=seconds.get(stage.stage)) for stage in result.stages]
    result.settings["stock_offload"] = stock.offload
    if stock.forced_tiles:
        result.notes.append("the stock VAE fitted only in tiles, which change its pixels")


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Disables TF32, whose 10-bit mantissa in cuDNN's convolutions would exceed the float32 tolerances."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _size(spec: Spec) -> str:
    return f"{spec.width}x{spec.height}" + (f"x{spec.num_frames}" if spec.num_frames > 1 else "")
