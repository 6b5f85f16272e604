"""AMBER (Wang et al., arXiv 2311.07397): captions, and yes/no questions on existence, attributes and relations."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...plumbing.files import read_json
from ...plumbing.replies import read_replies
from ...plumbing.tables import read_records, read_text
from ..words import ARTICLES, TOKEN, singular
from .answers import pair_by_id
from .base import IMAGE_COLUMN, SHORT_ANSWER, Answered, Benchmark, Item, percent
from .chair import caption_counts, caption_metrics
from .replies import plain_reading

DIMENSIONS = {
    "discriminative-hallucination": ("existence",),
    "discriminative-relation": ("relation",),
    "relation": ("relation",),
    **{f"discriminative-attribute-{kind}": ("attribute", kind) for kind in ("state", "number", "action")},
}
# The official scorer counts nouns only. These words are verbs or adjectives unless an article comes before them.
SELDOM_NOUNS = {"can", "watch", "drawing", "skate", "lock", "support", "drink"}
NEVER_COUNTED = {"hot", "leave", "leaves", "men", "sunglasses", "vases"}  # Its tagger or lemmatiser loses these.
tenths = np.vectorize(lambda value: round(float(value), 1))


def share(part: Any, whole: Any, start: float = 0.001) -> Any:
    """A percentage as the official scorer has it, whose denominators start just above 0."""
    return tenths(percent(part, whole + start))


class Amber(Benchmark):
    name = "amber"

    def __init__(self, truth: Sequence[Path]) -> None:
        """`truth` is annotations.json or its folder, then for `eval` a query file."""
        path = truth[0] / "annotations.json" if truth[0].is_dir() else truth[0]
        self.folder, self.by_id = path.parent, {}
        for row in read_records(path, {name: (name,) for name in ("id", "type", "truth", "hallu")}):
            if (kind := row.text("type")) != "generative" and kind not in DIMENSIONS:
                raise ValueError(f"{row.place} has the unknown type '{kind}'. Use AMBER's annotations.json.")
            answer = (tuple(row["truth"]), tuple(row["hallu"])) if kind == "generative" else row.text("truth")
            self.by_id[row.text("id")] = Item(row.text("id"), "", answer, kind)
        columns = {"id": ("id",), "image": IMAGE_COLUMN, "answer": ("query",)}
        queries = [row for file in truth[1:] for row in read_records(file, columns)]
        self.asking = bool(queries)
        if queries:
            self.by_id = {
                row.text("id"): Item(
                    row.text("image"), query + SHORT_ANSWER * (item.kind != "generative"), item.truth, item.kind
                )
                for row, (item, query) in zip(queries, pair_by_id(queries, self.by_id), strict=True)
            }
        self.restrict({item.kind == "generative" for item in self.by_id.values()})

    def restrict(self, generative: set[bool]) -> None:
        """Keep the captions, the questions or both. The verdict rests on the questions where there are any."""
        self.items = [item for item in self.by_id.values() if (item.kind == "generative") in generative]
        self.headline, self.recall = ("accuracy", None) if False in generative else ("hal", "cover")
        self.max_new_tokens = 512 if True in generative else 8
        self.shown = ("hal", "chair", "cover", "cog", "length", "looping") * (True in generative)
        self.shown += ("accuracy", "precision", "recall", "f1") * (False in generative)

    def read_answers(self, path: Path) -> Answered:
        self.asking = False
        answered = pair_by_id(read_replies(path, {"id": ("id", "question_id")}), self.by_id)
        self.restrict({item.kind == "generative" for item, _ in answered})
        return answered

    @cached_property
    def vocabulary(self) -> tuple[dict[str, list[str]], set[str], set[str]]:
        """Each object's related words, all the words that count, and those that are never wrong."""
        safe = set(read_text(self.folder / "safe_words.txt").split())
        related = read_json(self.folder / "relation.json")
        return related, {*related, *(word for words in related.values() for word in words)}, safe

    def nouns(self, text: str) -> list[tuple[str, tuple[int, int]]]:
        known, tokens = self.vocabulary[1], list(TOKEN.finditer(text))
        return [
            (word, token.span())
            for before, token in zip(["", *(t[0].lower() for t in tokens)], tokens, strict=False)
            if (word := singular(token[0], known)) in known
            and token[0] not in NEVER_COUNTED
            and (token[0] not in SELDOM_NOUNS or before in ARTICLES)
        ]

    def match(self, word: str, objects: Sequence[str]) -> int | None:
        """The first object that a word stands for. Related words are tried before the objects' own names."""
        related = [index for index, name in enumerate(objects) if word in self.vocabulary[0].get(name, ())]
        return related[0] if related else objects.index(word) if word in objects else None

    def parse(self, answer: str, question: str = "") -> str | None:
        """Stored answers must be exactly Yes or No. Those that `eval` generates are read first, as AMBER's users do."""
        return plain_reading(answer, question) if self.asking else {"Yes": "yes", "No": "no"}.get(answer)

    def invented(self, item: Item, answer: str) -> list[tuple[int, int]]:
        if item.kind != "generative":
            return [] if self.parse(answer, item.prompt) == item.truth else [(0, len(answer))]
        safe = self.vocabulary[2]
        return [
            span for word, span in self.nouns(answer) if word not in safe and self.match(word, item.truth[0]) is None
        ]

    def tally_caption(self, item: Item, text: str) -> Counter[str]:
        (present, tempting), wrong = item.truth, len(self.invented(item, text))
        nouns = [word for word, _ in self.nouns(text)]
        judged = [word for word in nouns if word not in self.vocabulary[2]]
        covered = {self.match(word, present) for word in judged} - {None}
        tempted = {self.match(word, tempting) for word in judged if self.match(word, present) is None} - {None}
        counts = Counter(
            nouns=len(nouns), wrong=wrong, hallucinating=wrong > 0, present=len(present), covered=len(covered)
        )
        return (
            counts
            + Counter(tempting=len(tempting), tempted=len(tempted))
            + caption_counts(text, len(TOKEN.findall(text)))
        )

    def tally(self, answered: Answered) -> Counter[str]:
        counts: Counter[str] = Counter()
        for item, answer in answered:
            if item.kind == "generative":
                counts.update(self.tally_caption(item, answer))
                continue
            said = self.parse(answer, item.prompt)
            facts = {"asked": 1, "right": said == item.truth, "said_no": said == "no", "is_no": item.truth == "no"}
            facts["hits"] = said == item.truth == "no"
            for prefix in ("", *(f"{dimension}_" for dimension in DIMENSIONS[item.kind])):
                counts.update({prefix + name: int(value) for name, value in facts.items()})
            counts.update(unparsed=bool(answer.strip()) and not said)
        return counts

    def metrics(self, counts: Mapping[str, Any]) -> dict[str, Any]:
        found = {}
        if "captions" in counts:
            pairs = {"chair": ("wrong", "nouns"), "cover": ("covered", "present"), "cog": ("tempted", "tempting")}
            pairs["hal"] = ("hallucinating", "captions")
            found = {name: share(counts[a], counts[b]) for name, (a, b) in pairs.items()} | caption_metrics(counts)
        for prefix in sorted(key.removesuffix("asked") for key in counts if key.endswith("asked")):
            start = 0.003 if prefix == "attribute_" else 0.001  # No is the positive class.
            p, r = (share(counts[f"{prefix}hits"], counts[prefix + whole], start) for whole in ("said_no", "is_no"))
            f1 = 2 * (p / 100) * (r / 100) / (p / 100 + r / 100 + (0.001 if prefix == "existence_" else 0.0001))
            accuracy = share(counts[f"{prefix}right"], counts[f"{prefix}asked"], start)
            found |= {
                f"{prefix}accuracy": accuracy,
                f"{prefix}precision": p,
                f"{prefix}recall": r,
                f"{prefix}f1": tenths(100 * f1),
            }
        return found
