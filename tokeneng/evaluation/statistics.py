"""Paired bootstrap intervals, the truncation control, and the verdict."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .benchmarks.base import Answered, Benchmark, percent
from .words import sentence_ends

SAMPLES = 2000
FEWEST_IMAGES = 10  # Below this, a bootstrap interval means nothing.
LONGEST_CUT = 40
# How far a figure may rise above the base model's before captions count as degraded: in points, or as a share.
POINTS = {"repeating": 5, "repeated_phrases": 2}
PERPLEXITY_SHARE = 0.25
FAULTS = {
    "looping": "more of them loop",
    "repeating": "more of them run into the loop guard",
    "repeated_phrases": "they repeat more phrases",
    "perplexity": "their perplexity is far higher",
}
Surprises = Callable[[Answered], Sequence[Mapping[str, float]]]  # For each caption, as `Answerer.surprises` gives it.


def resampled(measure: Callable[[Any], dict[str, Any]], tallies: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Each metric on the data itself (entry 0) and on resamples of its images. One seed pairs all the runs."""
    keys, size = sorted({key for tally in tallies for key in tally}), len(tallies)
    table, generator = np.array([[tally[key] for key in keys] for tally in tallies], float), np.random.default_rng(0)
    draws = (np.bincount(generator.integers(size, size=size), minlength=size) @ table for _ in range(SAMPLES))
    totals = np.array([table.sum(axis=0), *draws])
    metrics = measure(defaultdict(lambda: np.zeros(SAMPLES + 1), zip(keys, totals.T, strict=True)))
    return {name: np.broadcast_to(values, SAMPLES + 1) for name, values in metrics.items()}


def reading_metrics(counts: Mapping[str, Any]) -> dict[str, Any]:
    perplexity = np.exp(counts["surprise"] / np.maximum(counts["scored"], 1))
    return {"perplexity": perplexity, "repeating": percent(counts["guarded"], counts["captions"])}


def interval(samples: Any) -> dict[str, float]:
    low, high = np.percentile(samples[1:], [2.5, 97.5])
    return {"change": float(samples[0]), "low": float(low), "high": float(high)}


class Baseline:
    """The base model's answers, against which others on the same items are judged."""

    def __init__(self, benchmark: Benchmark, answered: Answered, surprises: Surprises | None = None) -> None:
        self.benchmark = benchmark
        self.surprises = surprises
        self.scores, self.samples = self.measure(answered)
        self.images = len({item.image for item, _ in answered})
        self.cuts = []
        if benchmark.recall:  # The control: the same captions, cut after 0, 1, 2, ... sentences.
            ends = [[0, *sentence_ends(text)] for _, text in answered]
            for count in range(min(LONGEST_CUT, max(map(len, ends)) - 1)):
                cut = [
                    (item, text[: e[min(count, len(e) - 1)]]) for (item, text), e in zip(answered, ends, strict=True)
                ]
                self.cuts.append(resampled(benchmark.metrics, benchmark.tallies(cut)))
            self.cuts.append(self.samples)

    def measure(self, answered: Answered) -> tuple[dict[str, Any], dict[str, Any]]:
        """The scores, and their resamples."""
        scores = self.benchmark.score(answered)
        samples = resampled(self.benchmark.metrics, self.benchmark.tallies(answered))
        if self.benchmark.recall and self.surprises:
            reading = resampled(reading_metrics, self.surprises(answered))
            samples |= reading
            scores |= {name: float(values[0]) for name, values in reading.items()}
        return scores, samples

    def degraded(self, changes: Mapping[str, Mapping[str, float]]) -> str | None:
        """Why captions read worse than the base model's, beyond chance and by more than a margin."""
        margins = {"looping": 0.0, **POINTS}
        if "perplexity" in changes:
            margins["perplexity"] = PERPLEXITY_SHARE * self.scores["perplexity"]
        risen = (
            name for name, margin in margins.items() if changes[name]["low"] > 0 and changes[name]["change"] > margin
        )
        return next((FAULTS[name] for name in risen), None)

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
        scores, samples = self.measure(answered)
        changes = {name: interval(values - self.samples[name]) for name, values in samples.items()}
        result: dict[str, Any] = {"scores": scores, "changes": changes}
        better, worse = changes[benchmark.headline]["low"] > 0, changes[benchmark.headline]["high"] < 0
        if benchmark.recall:
            control = self.control(samples[benchmark.recall])
            result["control"] = gap = {"value": float(control[0]), **interval(samples[benchmark.headline] - control)}
            # More hallucination is no loss if it comes with more recall, where the control has nothing to offer.
            worse = gap["low"] > 0 and changes[benchmark.recall]["low"] <= 0
            result["degraded"] = self.degraded(changes)
            worse = worse or bool(result["degraded"])
            better = gap["high"] < 0 and not worse
        enough = self.images >= FEWEST_IMAGES
        return result | {"verdict": "better" if better and enough else "worse" if worse and enough else "cannot tell"}
