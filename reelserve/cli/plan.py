"""The `reelserve plan` command: reads its options, and prints the layout that `reelserve.plan` predicts."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reelserve.cli.console import Exit, Failure, Json, show, show_json, show_table
from reelserve.files import BadInput

if TYPE_CHECKING:
    from deployments.planning.hardware import Node
    from reelserve.plan.layout import Layout, Weights


def plan(
    config: Annotated[Path | None, typer.Argument(help="A Serve config. Default: the packaged one.")] = None,
    gpus: Annotated[
        str | None, typer.Option(help="GPUs on each node, such as 8 or 4,4. Default: this machine's.")
    ] = None,
    gpu_memory: Annotated[float | None, typer.Option(min=0.1, max=10_000, help="GiB on each GPU.")] = None,
    host_memory: Annotated[
        float | None, typer.Option(min=0.1, max=100_000, help="GiB of host memory on each node.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a config, and show where its stages would go and the memory they would take."""
    from reelserve.config import read_config
    from reelserve.plan import lay_out

    nodes = [dataclasses.replace(n, host_gib=host_memory or n.host_gib) for n in _nodes(gpus, gpu_memory)]
    layout = lay_out(read_config(config), nodes)
    if as_json:
        show_json(dataclasses.asdict(layout))
    else:
        _show(layout)
    if layout.problems:
        raise Failure("; ".join(layout.problems), Exit.BAD_INPUT)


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
