"""Checks this machine and one model, with no Ray and no config file: python -m models.check SOURCE"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePath

from models import demo
from models.check import released_wan
from models.check.cases import ModelCase, RequestOverrides, VlmCase, default_request, request_for
from models.check.report import CheckReport, ModelResult, describe_error
from models.errors import SetupError
from models.families import find_family
from models.loading.checkpoint import Checkpoint
from models.loading.options import DTYPES, QUANTS, LoadOptions
from models.memory.plan import OFFLOAD_MODES, STAGES, auto_offload_to_none, plan_single_gpu
from models.out_of_memory import use_expandable_segments

FAILED, BAD_INPUT = 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        overrides = RequestOverrides(options.size, options.frames, options.steps)
    except SetupError as error:
        _log(f"error: {error}")
        return BAD_INPUT
    use_expandable_segments()  # as the service does, and before CUDA starts
    from models.check.machine import check_machine
    from models.check.run import check_case

    report = CheckReport(check_machine())
    with tempfile.TemporaryDirectory() as folder:
        for source, is_vlm in [(options.source, False), *((vlm, True) for vlm in options.vlm)]:
            try:
                case = _vlm(source, options) if is_vlm else _model(source, options, overrides, Path(folder))
            except Exception as error:
                report.models.append(ModelResult(source, failures=[describe_error(error)]))
            else:
                report.models.append(check_case(case, random_weights=options.random_weights, log=_log))
    print(json.dumps(report.to_json()) if options.json else report.to_text())
    if report.failed:
        _log(f"error: failed: {', '.join(report.failed)}")
    return FAILED if report.failed else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m models.check", description=__doc__)
    add = parser.add_argument
    add("source", nargs="?", default="auto", help="a hub id, a folder, demo, or auto: Wan2.1-1.3B on a GPU")
    add("--vlm", action="append", default=[], metavar="SOURCE", help="check this VLM too")
    add("--random-weights", action="store_true", help="download no weights")
    add("--json", action="store_true", help="print JSON instead of text")
    add("--size", metavar="WIDTHxHEIGHT")
    add("--frames", type=int)
    add("--steps", type=int)
    add("--family", default="auto")
    add("--dtype", choices=["auto", *DTYPES], default="auto")
    add("--offload", choices=["auto", *OFFLOAD_MODES], default="auto")
    add("--quant", choices=QUANTS)
    add("--attention", default="auto")
    add("--compile", action=argparse.BooleanOptionalAction, help="default: on a GPU, if it works")
    return parser


def _model(source: str, given: argparse.Namespace, overrides: RequestOverrides, scratch: Path) -> ModelCase:
    import torch

    on_gpu = torch.cuda.is_available()
    if source == "auto":
        source = released_wan.HUB_ID if on_gpu else "demo"
    name = PurePath(source).name
    if given.random_weights:
        source = released_wan.offline_source(source, scratch)
    if source == "demo" and given.family in ("auto", "wan"):
        family = demo.open_family(Checkpoint.open(str(demo.FOLDER)), {})
    else:
        family = find_family(Checkpoint.open(str(demo.FOLDER) if source == "demo" else source), given.family)
    card, dtype = family.card, "fp32"
    if on_gpu:
        dtype = card.dtype if torch.cuda.get_device_capability()[0] >= 8 else "fp16"
    if given.compile and not card.compiles:
        raise SetupError(f"--compile: the {card.family} family is not compiled; remove it")
    if given.quant and card.fixed_weights:
        raise SetupError(f"--quant does not apply to the {card.family} family; remove it")
    if not on_gpu and given.offload not in ("auto", "none"):
        raise SetupError("--offload moves weights off a GPU, and there is none; remove it")
    compiles = on_gpu and card.compiles and given.offload in ("auto", "none")
    options = LoadOptions(
        device="cuda" if on_gpu else "cpu",
        dtype=dtype if given.dtype == "auto" else given.dtype,
        attention=given.attention,
        compile=given.compile if given.compile is not None or compiles else False,
        offload=given.offload,
        quant=given.quant,
    )
    spec = request_for(family, default_request(family), options.device, overrides)
    if not on_gpu:
        return ModelCase(name, family, dict.fromkeys(STAGES, auto_offload_to_none(options)), spec)
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory
    return ModelCase(name, family, plan_single_gpu(family, options, gpu_bytes), spec)


def _vlm(source: str, given: argparse.Namespace) -> VlmCase:
    import torch

    return VlmCase(PurePath(source).name, source, torch.cuda.is_available(), dtype=given.dtype)


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
