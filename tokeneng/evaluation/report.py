"""A self-contained HTML report of an evaluation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..cards.summary import READING, remarks, title
from ..inference.gallery import render_page, thumbnail
from .benchmarks.base import SHORT_ANSWER, Answered, Benchmark
from .wording import headline_sentence, meaning, verdict_sentence

EXAMPLES = 24
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fbf", "#8c564b", "#999933")
LEFT, RIGHT, TOP, BOTTOM = 56, 540, 16, 320  # The plot's edges.


def chart_svg(results: Mapping[str, Any]) -> str:
    """Hallucination against recall. A point below the control's curve does better than saying less."""
    runs, recall, headline = results["runs"], results["recall"], results["headline"]
    points = [(run["scores"][recall], run["scores"][headline]) for run in runs]
    spans = [max(10, 10 * math.ceil(1.05 * max(values) / 10)) for values in zip(*points, strict=True)]

    def at(x: float, y: float) -> tuple[float, float]:
        return round(LEFT + (RIGHT - LEFT) * x / spans[0], 1), round(BOTTOM - (BOTTOM - TOP) * y / spans[1], 1)

    parts = []
    for step in range(6):
        x, y = at(spans[0] * step / 5, spans[1] * step / 5)
        parts.append(f'<path stroke="#8884" d="M{x} {TOP}V{BOTTOM}M{LEFT} {y}H{RIGHT}"/>')
        parts.append(f'<text x="{x}" y="{BOTTOM + 18}" text-anchor="middle">{spans[0] * step // 5}</text>')
        parts.append(f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{spans[1] * step // 5}</text>')
    for index, (run, point) in enumerate(zip(runs, points, strict=True)):
        colour = "#888" if "curve" in run else COLOURS[(index - 1) % len(COLOURS)]
        if curve := run.get("curve"):
            path = " ".join("{},{}".format(*at(*one)) for one in curve)
            parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        name = escape(run["name"])
        parts.append(
            '<circle cx="{}" cy="{}" r="6" fill="{}"><title>{}</title></circle>'.format(*at(*point), colour, name)
        )
        parts.append(f'<circle cx="{LEFT + 16}" cy="{TOP + 16 + 20 * index}" r="6" fill="{colour}"/>')
        label = name + ", and its captions cut short" * ("curve" in run)
        parts.append(f'<text x="{LEFT + 28}" y="{TOP + 21 + 20 * index}">{label}</text>')
    centred = 'text-anchor="middle"'
    parts.append(
        f'<text x="{(LEFT + RIGHT) / 2}" y="{BOTTOM + 42}" {centred}>Real objects named ({title(recall)}, %)</text>'
    )
    turned = f'transform="translate(16 {(TOP + BOTTOM) / 2}) rotate(-90)"'
    parts.append(f"<text {turned} {centred}>Captions that invent ({title(headline)}, %)</text>")
    return f'<svg viewBox="0 0 560 372" role="img" font-family="sans-serif" font-size="15">{"".join(parts)}</svg>'


def comparisons(results: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each export beside its base model."""
    for run in results["runs"]:
        if "changes" not in run:
            base = run["scores"]
            continue
        metrics = [name for name in ("invented", *results["shown"], *READING) if name in run["changes"]]
        yield {
            "run": run,
            "sentence": headline_sentence(results, base, run["scores"]),
            "reason": verdict_sentence(run),
            "rows": [(title(m), meaning(m, results), base[m], run["scores"][m], run["changes"][m]) for m in metrics],
        }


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
        setup=results["setup"],
        comparisons=list(comparisons(results)),
        remarks=remarks(results),
        chart=chart_svg(results) if results["recall"] else "",
        examples=examples(benchmark, answers, files),
    )
