"""Draws the waits of `benchmarks.simulation` as an SVG: a bar for each mean, and a tick for each p95."""

from collections.abc import Mapping

Waits = Mapping[str, Mapping[str, float]]  # by kind of request, "mean" and "p95"
COLOURS = ("#9a9a9a", "#1f6fd0")
PANEL, LABEL, BARS, ROW = 440, 100, 230, 44


def chart(panels: Mapping[str, Mapping[str, Waits]]) -> str:
    """`panels` has each policy's waits, by the panel's title."""
    parts = []
    for column, (title, policies) in enumerate(panels.items()):
        left = 10 + column * PANEL
        longest = max(max(each.values()) for waits in policies.values() for each in waits.values()) or 1
        parts.append(f'<text x="{left}" y="20" font-weight="bold">{title}: mean / p95 wait, s</text>')
        for index, (policy, waits) in enumerate(policies.items()):
            fill = f'fill="{COLOURS[index]}"'
            parts.append(f'<rect x="{left + index * 180}" y="32" width="10" height="10" {fill}/>')
            parts.append(f'<text x="{left + index * 180 + 15}" y="42">{policy}</text>')
            for row, (kind, wait) in enumerate(waits.items()):
                x, y = left + LABEL, 58 + row * ROW + index * 17
                mean, p95 = (wait[name] / longest * BARS for name in ("mean", "p95"))
                label = f"{wait['mean']:g} / {wait['p95']:g}"
                parts += [f'<text x="{left}" y="{y + 20}">{kind}</text>'] if not index else []
                parts += [
                    f'<rect x="{x}" y="{y}" width="{mean:.1f}" height="14" {fill}/>',
                    f'<rect x="{x}" y="{y + 6}" width="{p95:.1f}" height="2" {fill}/>',
                    f'<rect x="{x + p95:.1f}" y="{y}" width="2" height="14" {fill}/>',
                    f'<text x="{x + max(mean, p95) + 8:.1f}" y="{y + 11}">{label}</text>',
                ]
    size = f'width="{PANEL * len(panels)}" height="290"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
