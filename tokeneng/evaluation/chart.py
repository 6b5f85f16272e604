"""The plot of hallucination against recall, as SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from ..cards.summary import title

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fbf", "#8c564b", "#999933")
LEFT, RIGHT, TOP, BOTTOM = 56, 540, 16, 320  # The plot's edges.
Point = tuple[float, float]


class Series(NamedTuple):
    label: str
    colour: str
    dots: list[Point]
    line: Sequence[Point]


def find_series(results: Mapping[str, Any]) -> list[Series]:
    """Exports of one base model that differ only in the self-check's threshold lie on one line."""
    groups: dict[object, list[Mapping[str, Any]]] = {}
    for index, run in enumerate(results["runs"]):
        settings = run.get("settings", {})
        if not settings:
            base = index
        others = str({name: value for name, value in settings.items() if name not in ("threshold", "share")})
        groups.setdefault((base, others) if "threshold" in settings else index, []).append(run)
    series: list[Series] = []
    for first, *rest in groups.values():
        dots = [(run["scores"][results["recall"]], run["scores"][results["headline"]]) for run in (first, *rest)]
        if "curve" in first:
            series.append(Series(f"{first['name']}, and its captions cut short", "#888", dots, first["curve"]))
        else:
            label = first["name"] + f", at {len(dots)} thresholds" * bool(rest)
            series.append(Series(label, COLOURS[(len(series) - 1) % len(COLOURS)], dots, sorted(dots)))
    return series


def chart_svg(results: Mapping[str, Any]) -> str:
    """A point below the control's curve does better than saying less."""
    series = find_series(results)
    dots = [dot for one in series for dot in one.dots]
    spans = [max(10, 10 * math.ceil(1.05 * max(values) / 10)) for values in zip(*dots, strict=True)]

    def at(x: float, y: float) -> Point:
        return round(LEFT + (RIGHT - LEFT) * x / spans[0], 1), round(BOTTOM - (BOTTOM - TOP) * y / spans[1], 1)

    parts = []
    for step in range(6):
        x, y = at(spans[0] * step / 5, spans[1] * step / 5)
        parts.append(f'<path stroke="#8884" d="M{x} {TOP}V{BOTTOM}M{LEFT} {y}H{RIGHT}"/>')
        parts.append(f'<text x="{x}" y="{BOTTOM + 18}" text-anchor="middle">{spans[0] * step // 5}</text>')
        parts.append(f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{spans[1] * step // 5}</text>')
    for index, (label, colour, own, line) in enumerate(series):
        path = " ".join("{},{}".format(*at(*point)) for point in line)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for x, y in [*(at(*dot) for dot in own), (LEFT + 16, TOP + 16 + 20 * index)]:
            parts.append(f'<circle cx="{x}" cy="{y}" r="5" fill="{colour}"><title>{escape(label)}</title></circle>')
        parts.append(f'<text x="{LEFT + 28}" y="{TOP + 21 + 20 * index}">{escape(label)}</text>')
    across = f'x="{(LEFT + RIGHT) / 2}" y="{BOTTOM + 42}"'
    turned = f'transform="translate(16 {(TOP + BOTTOM) / 2}) rotate(-90)"'
    parts.append(f'<text {across} text-anchor="middle">Real objects named ({title(results["recall"])}, %)</text>')
    parts.append(f'<text {turned} text-anchor="middle">Captions that invent ({title(results["headline"])}, %)</text>')
    return f'<svg viewBox="0 0 560 372" role="img" font-family="sans-serif" font-size="15">{"".join(parts)}</svg>'
