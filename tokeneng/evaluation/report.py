"""A self-contained HTML report of an evaluation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..cards.summary import conditions, remarks, table, title
from ..inference.gallery import render_page, thumbnail
from .benchmarks.base import SHORT_ANSWER, Answered, Benchmark

EXAMPLES = 24
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fbf")
LEFT, RIGHT, TOP, BOTTOM = 56, 540, 16, 320  # The plot's edges.


def chart_html(results: Mapping[str, Any]) -> str:
    """Hallucination against recall. A point below the control's curve does better than saying less."""
    runs, recall, headline = results["runs"], results["recall"], results["headline"]
    points = [(run["scores"][recall], run["scores"][headline]) for run in runs]
    spans = [max(10, 10 * math.ceil(1.05 * max(values) / 10)) for values in zip(*points, strict=True)]

    def at(x: float, y: float) -> tuple[float, float]:
        return round(LEFT + (RIGHT - LEFT) * x / spans[0], 1), round(BOTTOM - (BOTTOM - TOP) * y / spans[1], 1)

    parts = []
    for step in range(6):
        x, y = at(spans[0] * step / 5, spans[1] * step / 5)
        parts.append(f'<path class="grid" d="M{x} {TOP}V{BOTTOM}M{LEFT} {y}H{RIGHT}"/>')
        parts.append(f'<text x="{x}" y="{BOTTOM + 18}" text-anchor="middle">{spans[0] * step // 5}</text>')
        parts.append(f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{spans[1] * step // 5}</text>')
    legend = ['<li><i style="background:#888;height:2px"></i>control: base captions, cut short</li>']
    for index, (run, point) in enumerate(zip(runs, points, strict=True)):
        colour = "#888" if "curve" in run else COLOURS[(index - 1) % len(COLOURS)]
        if "curve" in run:
            parts.append(f'<polyline points="{" ".join("{},{}".format(*at(*one)) for one in run["curve"])}"/>')
        x, y = at(*point)
        parts.append(f'<circle cx="{x}" cy="{y}" r="6" fill="{colour}"><title>{escape(run["name"])}</title></circle>')
        legend.append(f'<li><i style="background:{colour}"></i>{escape(run["name"])}</li>')
    parts.append(f'<text x="{(LEFT + RIGHT) / 2}" y="{BOTTOM + 40}" text-anchor="middle">{title(recall)} (%)</text>')
    parts.append(
        f'<text transform="translate(14 {BOTTOM / 2}) rotate(-90)" text-anchor="middle">{title(headline)} (%)</text>'
    )
    return (
        "<h2>Hallucination against recall</h2><p>Below the curve is better than saying less.</p>"
        f'<div class="chart"><svg viewBox="0 0 560 370" role="img">{"".join(parts)}</svg>'
        f"<ul>{''.join(legend)}</ul></div>"
    )


def marked(text: str, spans: Sequence[tuple[int, int]]) -> list[str]:
    """A text in pieces, of which every second is one of the spans."""
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    return [text[start:stop] for start, stop in pairwise(edges)]


def examples(benchmark: Benchmark, answers: Sequence[Answered], files: Mapping[str, Path]) -> Iterator[dict[str, Any]]:
    """The items on which the runs differ come first, whichever of them is right."""
    rows = [[(item, text, benchmark.invented(item, text)) for item, text in row] for row in zip(*answers, strict=True)]
    rows.sort(key=lambda row: (len({bool(spans) for *_, spans in row}) == 1, not any(spans for *_, spans in row)))
    for row in list({row[0][0]: row for row in rows}.values())[:EXAMPLES]:
        item = row[0][0]
        truth = item.truth
        if not isinstance(truth, str):
            truth = ", ".join(sorted(truth[0] if item.kind else truth))
        yield {
            "image": item.image,
            "picture": thumbnail(files[item.image]),
            "prompt": item.prompt.removesuffix(SHORT_ANSWER),
            "truth": truth,
            "answers": [marked(text, spans) for _, text, spans in row],
        }


def render_report(
    results: Mapping[str, Any], benchmark: Benchmark, answers: Sequence[Answered], files: Mapping[str, Path]
) -> str:
    return render_page(
        Path(__file__).with_name("report.html"),
        title=results["benchmark"].upper(),
        names=[run["name"] for run in results["runs"]],
        conditions=conditions(results),
        table=table(results),
        remarks=remarks(results),
        chart=chart_html(results) if results["recall"] else "",
        examples=examples(benchmark, answers, files),
    )
