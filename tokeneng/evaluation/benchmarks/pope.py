"""POPE (Li et al., arXiv 2305.10355), and users' own yes/no questions."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..tables import Record, plain_name, read_records
from .base import (
    ANSWER_COLUMN,
    IMAGE_COLUMN,
    SHORT_ANSWER,
    Answered,
    Benchmark,
    Item,
    answer_text,
    harmonic_mean,
    pair_by_id,
    percent,
    plain_id,
)

COLUMNS = {
    "image": IMAGE_COLUMN,
    "question": ("question", "text", "query", "prompt"),
    "label": ("label", "truth", "ground_truth", "expected", "expected_answer", "correct_answer", "gt", "answer"),
    "id": ("question_id", "id"),
}
LABELS = dict.fromkeys(["yes", "y", "true", "t", "1", "1.0"], "yes") | dict.fromkeys(
    ["no", "n", "false", "f", "0", "0.0"], "no"
)


def read_label(value: object, place: str) -> str:
    if (label := LABELS.get(str(value).strip().lower().rstrip("."))) is None:
        raise ValueError(f"{place} has the label '{value}'. Write yes or no.")
    return label


def plain_reading(answer: str) -> str | None:
    """Yes or no where an answer's first sentence plainly says so."""
    words = re.findall(r"[a-z']+", re.split(r"[.\n]", answer.strip().lower())[0])
    if words[:1] in (["yes"], ["no"]):
        return words[0]
    return "no" if any(word in ("no", "not") or word.endswith("n't") for word in words) else None


class YesNo(Benchmark):
    """Yes is the positive class. An answer that is neither yes nor no is wrong."""

    name, headline = "yes/no", "accuracy"
    shown = ("accuracy", "precision", "recall", "f1", "yes_ratio")

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self.items = list(items)

    def read_questions(self, truth: Sequence[Path]) -> list[Record]:
        """Each of several files, such as POPE's splits, also gets an accuracy of its own."""
        records = []
        for path in truth:
            own, split = read_records(path, COLUMNS), re.sub(r"\W", "_", path.stem) if len(truth) > 1 else ""
            labels = [read_label(row["label"], row.place) for row in own]
            questions = [(row.text("image"), row.text("question") + SHORT_ANSWER) for row in own]
            self.items += [Item(*question, label, split) for question, label in zip(questions, labels, strict=True)]
            records += own
        return records

    def parse(self, answer: str) -> str | None:
        return plain_reading(answer)

    def invented(self, item: Item, answer: str) -> list[tuple[int, int]]:
        return [] if self.parse(answer) == item.truth else [(0, len(answer))]

    def tally(self, answered: Answered) -> Counter[str]:
        counts: Counter[str] = Counter()
        for item, answer in answered:
            said = self.parse(answer)
            counts.update(asked=1, right=said == item.truth, said_yes=said == "yes", is_yes=item.truth == "yes")
            if item.kind:
                counts.update({f"{item.kind}.asked": 1, f"{item.kind}.right": int(said == item.truth)})
            counts.update(
                hits=said == item.truth == "yes",
                unparsed=bool(answer.strip()) and plain_reading(answer) != (said or ""),
            )
        return counts

    def metrics(self, counts: Mapping[str, Any]) -> dict[str, Any]:
        splits = [key.removesuffix(".asked") for key in counts if key.endswith(".asked")]
        precision, recall = percent(counts["hits"], counts["said_yes"]), percent(counts["hits"], counts["is_yes"])
        return {
            "accuracy": percent(counts["right"], counts["asked"]),
            "precision": precision,
            "recall": recall,
            "f1": harmonic_mean(precision, recall),
            "yes_ratio": percent(counts["said_yes"], counts["asked"]),
            **{f"{split}_accuracy": percent(counts[f"{split}.right"], counts[f"{split}.asked"]) for split in splits},
        }


class Pope(YesNo):
    """With the official parser, for which whatever is not no is yes."""

    name = "pope"

    def __init__(self, truth: Sequence[Path]) -> None:
        super().__init__()
        self.records = self.read_questions(truth)

    def parse(self, answer: str) -> str:
        return "no" if {"No", "no", "not"} & set(answer.split(".")[0].replace(",", "").split(" ")) else "yes"

    def read_answers(self, path: Path) -> Answered:
        """Answers pair with questions by `question_id`, or else by their order."""
        columns = {"id": COLUMNS["id"], "question": ("question", "prompt", "query"), "answer": ANSWER_COLUMN}
        answers = read_records(path, columns)
        ids = {plain_id(str(row.values.get("id"))): item for row, item in zip(self.records, self.items, strict=True)}
        if len(ids) == len(self.items) and all("id" in record.values for record in (*answers, *self.records)):
            answered = pair_by_id(answers, ids)
        elif len(answers) > len(self.items) or len(answers) < len(self.items) and "question" not in answers[0].values:
            raise ValueError(
                f"{path} has {len(answers)} answers for {len(self.items)} questions, which order alone cannot pair. "
                "Give each its question_id, or use the matching truth."
            )
        else:
            answered = [(item, answer_text(record)) for item, record in zip(self.items, answers, strict=False)]
        for record, (item, answer) in zip(answers, answered, strict=True):
            asked = item.prompt.removesuffix(SHORT_ANSWER)
            if plain_name(answer) == plain_name(asked):
                raise ValueError(f"{record.place} holds the question in place of an answer. Pass the answers' file.")
            # Some copies of POPE keep an old typo.
            given, wanted = (
                plain_name(q).replace("imange", "image") for q in (record.values.get("question", asked), asked)
            )
            if wanted not in given:
                raise ValueError(
                    f"{record.place} does not answer the truth's '{asked}'. Use the matching split and order."
                )
        return answered
