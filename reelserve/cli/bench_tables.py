"""Prints a benchmark's results and comparisons as tables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reelserve.cli.console import bar, show, show_table

_MOST_LINES = 10
_LOSSY = "LOSSY: a fixture asks for acceleration, which trades fidelity for time."


def show_run(summary: Mapping[str, Any], folder: Path) -> None:
    if not summary["valid"]:
        show("INVALID, so there are no figures:", "bold red")
        _show_list(summary["faults"])
        show(f"Run folder: {folder}")
        return
    fixtures = {name: figures["seconds"] for name, figures in summary["fixtures"].items()}
    longest = max(seconds["median"] for seconds in fixtures.values())
    rows = [
        (name, f"{s['median']:.3f}", _interval(s), bar(s["median"] / longest)) for name, s in fixtures.items()
    ]
    show_table(["fixture", ">median s", ">95% interval", ""], rows)
    if stages := summary["stage_ms"]:
        total = sum(stages.values())
        stage_rows = [(name, f"{ms:,.1f}", bar(ms / total)) for name, ms in stages.items()]
        show_table(["stage, by the server's word", ">mean ms", ""], stage_rows)
    each = summary["seconds_per_output"]
    show(
        f"{each['median']:.3f} s an output ({_interval(each)}), {summary['outputs_per_hour']:,.0f} "
        f"outputs an hour; median of {summary['rounds']} rounds at concurrency {summary['concurrency']}",
        "bold",
    )
    if summary["concurrency"] > 1:
        tail = ", ".join(f"{name} {seconds:.3f} s" for name, seconds in summary["latency_s"].items())
        show(
            f"Throughput {1 / each['median']:.3g} outputs a second; latency of {summary['requests']}: {tail}"
        )
    if summary["warnings"]:
        show("The server warned:", "yellow")
        _show_list(summary["warnings"])
    _show_labels(summary)
    again = "" if summary["seed_policy"] == "list" else f" (--seed {summary['seed']} repeats its requests)"
    show(f"Valid. Run folder: {folder}{again}")
    show(summary["notice"])


def show_comparison(result: Mapping[str, Any]) -> None:
    rows = [
        (
            name,
            f"{each['speed_up']['median']:.2f}x",
            _interval(each["speed_up"], 2),
            _psnr(each),
            _steps(each),
        )
        for name, each in result["fixtures"].items()
    ]
    show_table(["fixture", ">A / B", ">95% interval", "PSNR", "diverges at"], rows)
    ratio = result["speed_up"]
    unclear = ratio["low"] is None or ratio["low"] <= 1 <= ratio["high"]
    show(
        f"B is {ratio['median']:.2f}x as fast as A ({_interval(ratio, 2)}); median of "
        f"{result['rounds']} paired rounds{'; this does not show a difference' if unclear else ''}",
        "bold",
    )
    if result["differences"]:
        show("The runs differ:")
        _show_list(result["differences"])
    _show_labels(result)
    show(result["notice"])


def _show_labels(result: Mapping[str, Any]) -> None:
    if result["lossy"]:
        show(_LOSSY, "yellow")
    if result["caveats"]:
        show(f"UNFIT FOR CLAIMS: {'; '.join(result['caveats'])}.", "yellow")


def _show_list(lines: list[str]) -> None:
    for line in lines[:_MOST_LINES]:
        show(f"  {' '.join(line.split())}")
    if len(lines) > _MOST_LINES:
        show(f"  and {len(lines) - _MOST_LINES} more, which --json lists")


def _interval(figure: Mapping[str, Any], digits: int = 3) -> str:
    return (
        "no interval"
        if figure["low"] is None
        else f"{figure['low']:.{digits}f} to {figure['high']:.{digits}f}"
    )


def _psnr(fixture: Mapping[str, Any]) -> str:
    if spread := fixture["psnr_db"]:
        return f"{spread['median']:.1f} dB, least {spread['least']:.1f}"
    return fixture["no_psnr"] or "identical"


def _steps(fixture: Mapping[str, Any]) -> str:
    if not fixture["step_dumps"]:
        return "no dumps"
    return "no step" if (step := fixture["first_diverging_step"]) is None else f"step_{step:03d}"
