"""A run's chart: a bar per fixture, split by stage, with its interval."""

import re
from collections.abc import Mapping
from html import escape
from typing import Any

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#999999")
_LEFT, _BAR, _ROW, _WIDTH = 190, 460, 28, 760


def chart(summary: Mapping[str, Any]) -> str:
    if not summary["valid"]:
        return _svg([_text(10, 24, "Invalid run: no figures")], 40)
    fixtures, stages = summary["fixtures"], list(summary["stage_ms"])
    colours = {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(stages)}
    scale = _BAR / max(each["seconds"]["high"] or each["seconds"]["median"] for each in fixtures.values())
    marks = ["lossy"] * summary["lossy"] + ["unfit for claims"] * (not summary["fit_for_claims"])
    title = f"Seconds a request: median of {summary['rounds']} rounds, 95% interval"
    parts = [_text(10, 22, "; ".join([title, *marks]))]
    for row, (name, figures) in enumerate(fixtures.items()):
        y, x, seconds = 40 + row * _ROW, float(_LEFT), figures["seconds"]
        shares = {stage: max(0, ms) for stage, ms in figures["stage_ms"].items()} or {"": 1}
        for stage, ms in shares.items():
            width = scale * seconds["median"] * ms / sum(shares.values())
            parts.append(_box(x, y, width, 18, colours.get(stage, _COLOURS[0])))
            x += width
        if seconds["high"]:
            low, high = _LEFT + scale * seconds["low"], _LEFT + scale * seconds["high"]
            parts.append(
                f'<path d="M{low:.1f} {y + 4}v10m0 -5H{high:.1f}m0 -5v10" stroke="#000" fill="none"/>'
            )
        parts += [
            _text(10, y + 14, name[:24]),
            _text(_LEFT + _BAR + 12, y + 14, f"{seconds['median']:.3f} s"),
        ]
    top = 50 + len(fixtures) * _ROW
    for index, stage in enumerate(stages):
        x, y = 10 + 148 * (index % 5), top + 20 * (index // 5)
        parts += [_box(x, y, 12, 12, colours[stage]), _text(x + 18, y + 11, stage[:18])]
    return _svg(parts, top + 20 * (len(stages) // 5) + 26)


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str) -> str:
    printable = re.sub("[\x00-\x1f\ufffe\uffff]", "?", text)  # XML has no way to write these
    return f'<text x="{x}" y="{y}">{escape(printable)}</text>'


def _svg(parts: list[str], height: int) -> str:
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
    head += 'font-family="sans-serif" font-size="13">'
    return "\n".join([head, _box(0, 0, _WIDTH, height, "#fff"), *parts, "</svg>\n"])
