"""What every benchmark gives: items, counts for one image's answers, and metrics from summed counts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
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
ANSWER_COLUMN = ("answer", "response", "caption", "output", "prediction", "ans", "text")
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


def plain_id(name: str) -> str:
    """pandas can save 7 as 7.0."""
    return name.removesuffix(".0")


def pair_by_id(records: Iterable[Any], items: Mapping[str, Item], key: Callable[[str], str] = plain_id) -> Answered:
    """Each answer with its item. An unknown or repeated id would skew the score, and is refused."""
    answered: dict[str, tuple[Item, str]] = {}
    for record in records:
        if (name := key(record.text("id"))) not in items:
            raise ValueError(f"{record.place} answers '{record['id']}', which the truth lacks. Use the matching truth.")
        if name in answered:
            raise ValueError(f"{record.place} answers '{record['id']}' a second time. Keep one answer for each.")
        answered[name] = (items[name], answer_text(record))
    return list(answered.values())


def answer_text(record: Any) -> str:
    """A null answer is an empty one, but a row without the column is a mistake."""
    value = record.values["answer"] if "answer" in record.values else record["answer"]
    if not isinstance(value, str | None):
        raise ValueError(f"{record.place} has the answer {value!r}, which is not text. Give the model's own words.")
    return value or ""
