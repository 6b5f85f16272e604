"""What every benchmark gives: items, counts for one image's answers, and metrics from summed counts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

IMAGE_COLUMN = (
    "image",
    "image_path",
    "image_file",
    "file_name",
    "image_name",
    "file",
    "path",
    "photo",
    "img",
    "image_id",
)
YES_LABELS = {"yes", "y", "true", "t", "1", "1.0", "1,0", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"}
NO_LABELS = {"no", "n", "false", "f", "0", "0.0", "0,0", "falsch", "faux", "falso", "onwaar"}  # As Excel translates.
SHORT_ANSWER = " Answer the question using a single word or phrase."


@dataclass(frozen=True)
class Item:
    image: str
    prompt: str
    truth: Any
    kind: str = ""


Answered = Sequence[tuple[Item, str]]


def percent(part: Any, whole: Any) -> Any:
    """0 where there is nothing to count. Like all metrics, it takes numbers or arrays of bootstrap samples."""
    return 100 * part / np.where(whole == 0, 1, whole)


def harmonic_mean(first: Any, second: Any) -> Any:
    return percent(2 * first * second, first + second) / 100


def by_image(answered: Iterable[tuple[Item, str]]) -> list[list[tuple[Item, str]]]:
    groups = defaultdict(list)
    for item, answer in answered:
        groups[item.image].append((item, answer))
    return list(groups.values())


class Benchmark:
    name: str
    headline: str  # The metric that the verdict rests on.
    shown: tuple[str, ...]  # The metrics that tables show.
    max_new_tokens = 8
    # A benchmark of captions names its recall, and its headline is then a rate of hallucination.
    recall: str | None = None
    items: list[Item]

    def tally(self, answered: Answered) -> Counter[str]:
        raise NotImplementedError

    def metrics(self, counts: Mapping[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def invented(self, item: Item, answer: str) -> list[tuple[int, int]]:
        """The spans of an answer that are wrong."""
        raise NotImplementedError

    def tallies(self, answered: Answered) -> list[Counter[str]]:
        """One count for each image, which is the unit that the bootstrap resamples."""
        return [
            self.tally(group) + Counter(empty=sum(not text.strip() for _, text in group))
            for group in by_image(answered)
        ]

    def score(self, answered: Answered) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        for tally in self.tallies(answered):
            counts.update(tally)
        problems = {
            "empty": counts["empty"],
            "unparsed": counts["unparsed"],
            "missing": len(self.items) - len(answered),
        }
        return (
            {name: float(value) for name, value in self.metrics(counts).items()}
            | {"answered": len(answered)}
            | problems
        )
