"""Paired bootstrap intervals, the truncation control, and the verdict."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from .benchmarks.base import Answered, Benchmark
from .words import sentence_ends

SAMPLES = 2000
FEWEST_IMAGES = 10  # Below this, a bootstrap interval means nothing.
LONGEST_CUT = 40


def resampled(benchmark: Benchmark, tallies: Sequence[Counter[str]]) -> dict[str, Any]:
    """Each metric on the data itself (entry 0) and on resamples of its images. One seed pairs all the runs."""
    keys, size = sorted({key for tally in tallies for key in tally}), len(tallies)
    table, generator = np.array([[tally[key] for key in keys] for tally in tallies], float), np.random.default_rng(0)
    draws = (np.bincount(generator.integers(size, size=size), minlength=size) @ table for _ in range(SAMPLES))
    totals = np.array([table.sum(axis=0), *draws])
    metrics = benchmark.metrics(defaultdict(lambda: np.zeros(SAMPLES + 1), zip(keys, totals.T, strict=True)))
    return {name: np.broadcast_to(values, SAMPLES + 1) for name, values in metrics.items()}


def interval(samples: Any) -> dict[str, float]:
    low, high = np.percentile(samples[1:], [2.5, 97.5])
    return {"change": float(samples[0]), "low": float(low), "high": float(high)}


class Baseline:
    """The base model's answers, against which others on the same items are judged."""

    def __init__(self, benchmark: Benchmark, answered: Answered) -> None:
        self.benchmark, self.scores = benchmark, benchmark.score(answered)
        tallies = benchmark.tallies(answered)
        self.images, self.samples, self.cuts = len(tallies), resampled(benchmark, tallies), []
        if benchmark.recall:  # The control: the same captions, cut after 0, 1, 2, ... sentences.
            ends = [[0, *sentence_ends(text)] for _, text in answered]
            for count in range(min(LONGEST_CUT, max(map(len, ends)) - 1)):
                cut = [
                    (item, text[: e[min(count, len(e) - 1)]]) for (item, text), e in zip(answered, ends, strict=True)
                ]
                self.cuts.append(resampled(benchmark, benchmark.tallies(cut)))
            self.cuts.append(self.samples)

    def curve(self) -> list[list[float]]:
        """The control's (recall, hallucination) after each number of sentences."""
        return [
            [float(cut[self.benchmark.recall or ""][0]), float(cut[self.benchmark.headline][0])] for cut in self.cuts
        ]

    def control(self, recall: Any) -> Any:
        """The control's hallucination at a recall, between the two nearest cuts, and at most the uncut captions'."""
        xs, ys = (
            np.array([cut[name or ""] for cut in self.cuts]).T
            for name in (self.benchmark.recall, self.benchmark.headline)
        )
        return np.array([y[-1] if r >= x[-1] else np.interp(r, x, y) for r, x, y in zip(recall, xs, ys, strict=True)])

    def compare(self, answered: Answered) -> dict[str, Any]:
        benchmark = self.benchmark
        samples = resampled(benchmark, benchmark.tallies(answered))
        changes = {name: interval(values - self.samples[name]) for name, values in samples.items()}
        result = {"scores": benchmark.score(answered), "changes": changes}
        better, worse = changes[benchmark.headline]["low"] > 0, changes[benchmark.headline]["high"] < 0
        if benchmark.recall:
            control = self.control(samples[benchmark.recall])
            result["control"] = gap = {"value": float(control[0]), **interval(samples[benchmark.headline] - control)}
            # More hallucination is no loss if it comes with more recall, where the control has nothing to offer.
            worse = gap["low"] > 0 and changes[benchmark.recall]["low"] <= 0 or changes["looping"]["low"] > 0
            better = gap["high"] < 0 and not worse
        enough = self.images >= FEWEST_IMAGES
        return result | {"verdict": "better" if better and enough else "worse" if worse and enough else "cannot tell"}
