"""`reelserve bench` and `reelserve bench compare`."""

import contextlib
import re
import secrets
import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from reelserve.cli import bench_tables
from reelserve.cli.console import Exit, Failure, Json, plain, progress, show_json
from reelserve.cli.services import ConfigFile, Private, Url, private_service, wants_private
from reelserve.files import BadInput

Pin = Annotated[str | None, typer.Option(help="Pins it: the run is invalid if another ran.")]


def bench(
    fixtures: Annotated[
        Path | None, typer.Argument(help="A JSONL file. Default: three for the demo.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="The run folder. Default: bench-runs/DATE-TIME.")
    ] = None,
    extend: Annotated[Path | None, typer.Option(help="Add rounds to this intact, identical run.")] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="Default: 5.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Requests in flight.")] = 1,
    warm_ups: Annotated[int, typer.Option(min=1, max=100, help="For each shape.")] = 1,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, help="The base of the rounds' seeds. Default: random.")
    ] = None,
    seed_policy: Annotated[
        Literal["derived", "fixed", "list"] | None,
        typer.Option(help="Default: derived, or list with --seeds."),
    ] = None,
    seeds: Annotated[str | None, typer.Option(help="A seed for each round: 1,2,3.")] = None,
    model: Pin = None,
    revision: Pin = None,
    dtype: Pin = None,
    quant: Annotated[str | None, typer.Option(help="Pins it; `none` for unquantised.")] = None,
    allow_cache: Annotated[list[str] | None, typer.Option(help="fixed_negative_embedding.")] = None,
    step_dumps: Annotated[bool, typer.Option("--step-dumps", help="Keep each step's latents.")] = False,
    hashes_only: Annotated[bool, typer.Option("--hashes-only", help="Do not keep the outputs.")] = False,
    note: Annotated[str | None, typer.Option(help="Kept with the run: a remote server's hardware.")] = None,
    timeout: Annotated[
        float, typer.Option(min=0.001, max=1e6, help="Seconds of silence that fail a request.")
    ] = 3600,
    url: Url = None,
    private: Private = False,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Time a server by our own clock, and check its work."""
    from reelserve.bench import setup
    from reelserve.bench.fixtures import EXAMPLE, read_fixtures
    from reelserve.bench.folder import Run
    from reelserve.bench.runner import Runner
    from reelserve.bench.summary import summarise
    from reelserve.bench.workload import Workload
    from reelserve.client.transport import Transport

    if extend and output:
        raise BadInput("--extend writes to the run it names; omit --output")
    if seeds is not None and not re.fullmatch(r"[0-9]{1,18}(, ?[0-9]{1,18})*", seeds):
        raise BadInput(f"--seeds must be like 1,2,3; not {seeds!r}")
    earlier = Run.load(extend) if extend else None
    if seed is None:  # random, so that no server can have the results cached
        seed = earlier.workload.seed if earlier else secrets.randbelow(2**31)
    pins = {"model": model, "model_revision": revision, "dtype": dtype, "quant": quant}
    workload = Workload(
        fixtures=read_fixtures(fixtures or EXAMPLE),
        seed_policy=seed_policy or ("list" if seeds else "derived"),
        seed=seed,
        pins={name: None if (name, pin) == ("quant", "none") else pin for name, pin in pins.items() if pin},
        allowed_cache=sorted(set(allow_cache or [])),
        concurrency=concurrency,
        warm_ups=warm_ups,
        step_dumps=step_dumps,
    )
    if run := earlier:
        setup.check_extension(run, workload, note, not hashes_only)
    else:
        run = setup.new_run(
            output or Path("bench-runs", time.strftime("%Y%m%d-%H%M%S")), workload, note, not hashes_only
        )
    chosen = setup.round_seeds(run, rounds, [int(each) for each in seeds.split(",")] if seeds else [])

    with contextlib.ExitStack() as stack:
        key = None
        if wants_private(url, private, config):
            theirs = stack.enter_context(private_service(config)).transport
            url, key = theirs.url, theirs.key
        transport = Transport(url, key, timeout)
        stack.enter_context(transport.http)
        bars = stack.enter_context(progress())
        task = bars.add_task("warm-up")
        runner = Runner(
            run, transport, lambda sent: bars.update(task, advance=1, description=plain(sent.label))
        )
        bars.update(task, total=runner.requests_in(len(chosen)))
        runner.add_rounds(chosen)

    summary = summarise(run)
    if as_json:
        show_json({"folder": str(run.folder), **summary})
    else:
        bench_tables.show_run(summary, run.folder)
    if faults := summary["faults"]:
        raise Failure(f"the run is invalid: {faults[0]}", Exit.INVALID_RUN)


def compare(
    a: Annotated[Path, typer.Argument(help="The baseline's run folder.")],
    b: Annotated[Path, typer.Argument(help="The other run's.")],
    tolerance: Annotated[
        float, typer.Option(min=0, help="Step dumps diverge past this share of the largest latent.")
    ] = 1e-4,
    as_json: Json = False,
) -> None:
    """Compare two runs: speed, PSNR and step dumps."""
    from reelserve.bench import compare as comparing
    from reelserve.bench.folder import Run

    runs = Run.load(a), Run.load(b)
    for run in runs:
        if run.faults:
            raise Failure(f"{run.folder} is invalid: {run.faults[0]}", Exit.INVALID_RUN)
    result = comparing.compare(*runs, tolerance)
    if as_json:
        show_json(result)
    else:
        bench_tables.show_comparison(result)
