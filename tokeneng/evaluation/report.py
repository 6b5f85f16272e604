"""A self-contained HTML report of an evaluation."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..cards.summary import READING, remarks, title
from ..inference.gallery import render_page, thumbnail
from .benchmarks.base import SHORT_ANSWER, Answered, Benchmark
from .chart import chart_svg
from .wording import headline_sentence, meaning, verdict_sentence

EXAMPLES = 24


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
