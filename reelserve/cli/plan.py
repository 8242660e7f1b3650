"""The `reelserve plan` command: reads its options, and prints the layout that `reelserve.plan` predicts."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from models.cost.timing import Speeds
from reelserve.cli.console import Exit, Failure, Json, show, show_json, show_table
from reelserve.files import BadInput

if TYPE_CHECKING:
    from deployments.planning.hardware import Node
    from reelserve.config import Config
    from reelserve.plan.layout import Layout, Weights

TOP = 5


def _for_suggest(text: str, low: float | None = None, high: float | None = None) -> Any:
    return typer.Option(help=f"With --suggest: {text}", min=low, max=high)


def _link(where: str, default: float) -> Any:
    return _for_suggest(f"GB/s {where}. Default: {default}.", 0.01, 100_000)


def plan(
    config: Annotated[Path | None, typer.Argument(help="A Serve config. Default: the packaged one.")] = None,
    gpus: Annotated[
        str | None, typer.Option(help="GPUs on each node, such as 8 or 4,4. Default: this machine's.")
    ] = None,
    gpu_memory: Annotated[float | None, typer.Option(min=0.1, max=10_000, help="GiB on each GPU.")] = None,
    host_memory: Annotated[
        float | None, typer.Option(min=0.1, max=100_000, help="GiB of host memory on each node.")
    ] = None,
    suggest: Annotated[
        bool, typer.Option("--suggest", help="Rank the parallel layouts that fit, by predicted times.")
    ] = False,
    model: Annotated[str | None, _for_suggest("the model to suggest for, if there are several.")] = None,
    top: Annotated[int | None, _for_suggest(f"layouts in each ranking. Default: {TOP}.", 1, 50)] = None,
    tflops: Annotated[
        float | None, _for_suggest(f"TFLOP/s that a GPU achieves. Default: {Speeds.tflops}.", 0.1, 100_000)
    ] = None,
    link_speed: Annotated[float | None, _link("between the GPUs of a node", Speeds.link)] = None,
    network_speed: Annotated[float | None, _link("from a whole node to the others", Speeds.network)] = None,
    host_link_speed: Annotated[float | None, _link("from host memory to a GPU", Speeds.host_link)] = None,
    as_json: Json = False,
) -> None:
    """Check a config, and show where its stages would go and the memory they would take."""
    from reelserve.config import read_config
    from reelserve.plan import lay_out

    nodes = [dataclasses.replace(n, host_gib=host_memory or n.host_gib) for n in _nodes(gpus, gpu_memory)]
    speeds = {"tflops": tflops, "link": link_speed, "network": network_speed, "host_link": host_link_speed}
    given = {name: value for name, value in speeds.items() if value is not None}
    if suggest:
        _suggest(read_config(config), nodes, given, top or TOP, model, as_json)
        return
    flags = [*map(_flag, given), *["--top"] * (top is not None), *["--model"] * (model is not None)]
    if flags:
        raise BadInput(f"{flags[0]} needs --suggest")
    layout = lay_out(read_config(config), nodes)
    if as_json:
        show_json(dataclasses.asdict(layout))
    else:
        _show(layout)
    if layout.problems:
        raise Failure("; ".join(layout.problems), Exit.BAD_INPUT)


def _flag(speed: str) -> str:
    return "--tflops" if speed == "tflops" else f"--{speed.replace('_', '-')}-speed"


def _suggest(
    config: Config, nodes: list[Node], speeds: dict[str, float], top: int, model: str | None, as_json: bool
) -> None:
    from reelserve.cli.plan_suggestions import show_suggestions
    from reelserve.plan.suggest import suggest

    found = suggest(config, nodes, Speeds(**speeds), top, model)
    if as_json:
        show_json(dataclasses.asdict(found))
    else:
        show_suggestions(found)


def _nodes(gpus: str | None, gib: float | None) -> list[Node]:
    from deployments.planning.cluster import cluster_nodes
    from deployments.planning.hardware import Node

    if gpus is None:
        nodes = cluster_nodes()
        if gib and not nodes[0].gpus:
            raise BadInput("this machine has no GPU, so --gpu-memory needs --gpus")
        return [dataclasses.replace(nodes[0], id="0", gpu_gib=gib or nodes[0].gpu_gib)]
    if not re.fullmatch(r"[0-9]{1,2}(, ?[0-9]{1,2}){0,255}", gpus):
        raise BadInput(f"--gpus must be like 8 or 4,4, for up to 256 nodes of up to 99; not {gpus!r}")
    counts = [int(count) for count in gpus.split(",")]
    return [Node(str(index), count, gib if count else None) for index, count in enumerate(counts)]


def _show(layout: Layout) -> None:
    rows = [
        (
            p.name,
            p.model,
            p.device or "no room",
            f"{p.share:g}" if p.share else "",
            p.dtype,
            p.offload + (", tiled" if p.vae_tiling else ""),
            _size(p.weights),
            _gib(p.peak_gib),
        )
        for p in layout.processes
    ]
    show_table(["stage", "model", "device", ">share", "dtype", "offload", ">weights", ">peak"], rows)
    if layout.gpus:
        sums = [
            (g.name, _size(g.weights), _gib(g.peak_gib), _gib(g.usable_gib), _gib(g.gib)) for g in layout.gpus
        ]
        show_table(["device", ">weights", ">peak", ">after margin", ">memory"], sums)
    for note in layout.notes:
        show(f"{note}.")


def _size(weights: Weights) -> str:
    if weights.bytes is None:
        return "unknown"
    size = (
        f"{weights.bytes / 2**30:.1f} GiB" if weights.bytes >= 2**30 else f"{weights.bytes / 2**20:.1f} MiB"
    )
    return f"{weights.bound} {size}".strip()


def _gib(size: float | None) -> str:
    return "unknown" if size is None else f"{size:.1f} GiB"
