"""POPE (Li et al., arXiv 2305.10355), and users' own yes/no questions."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...inference.image_names import ImageNames
from ...plumbing.replies import LABEL_COLUMNS, read_replies
from ...plumbing.tables import Record, plain_name, read_records
from .answers import pair_by_id, plain_id
from .base import IMAGE_COLUMN, NO_LABELS, SHORT_ANSWER, YES_LABELS, Answered, Benchmark, Item, harmonic_mean, percent
from .replies import plain_reading

COLUMNS = {
    "image": IMAGE_COLUMN,
    "question": ("question", "text", "query", "prompt"),
    "label": (*LABEL_COLUMNS, "answer"),
    "id": ("question_id", "id"),
}
IMAGE_FILE = re.compile(r"\.(jpe?g|png|webp)$", re.IGNORECASE)
FEWEST_TELLING = 20  # So many questions in the truth's order show that a short file is its beginning.
ANSWER_COLUMNS = {
    "id": COLUMNS["id"],
    "question": ("question", "prompt", "query", "input"),
    "image": ("image_source", *IMAGE_COLUMN, "file_path"),
    "label": (*LABEL_COLUMNS, "target", "answer"),
    "number": ("doc_id", "index", "idx", "qid", *COLUMNS["id"]),
}


def in_order(answers: list[Record]) -> list[Record]:
    """By their own numbers, since harnesses that run on several devices write rows as they come."""
    numbers = [plain_id(str(record.values.get("number"))) for record in answers]
    if not all(map(str.isdecimal, numbers)) or len(set(numbers)) < len(numbers):
        return answers
    return [record for _, record in sorted(zip(map(int, numbers), answers, strict=True))]


def as_label(value: object) -> str | None:
    text = str(value).strip().lower().rstrip(".")
    return "yes" if text in YES_LABELS else "no" if text in NO_LABELS else None


def read_label(value: object, place: str) -> str:
    if not (label := as_label(value)):
        raise ValueError(f"{place} has the label '{value}'. Write yes or no.")
    return label


def plain_question(text: object) -> str:
    """Some copies of POPE keep an old typo."""
    return plain_name(str(text).removesuffix(SHORT_ANSWER)).replace("imange", "image")


def check_pair(record: Record, item: Item, images: ImageNames) -> None:
    """Whatever else an answer's row says must agree with its question's."""
    asked = item.prompt.removesuffix(SHORT_ANSWER)
    if plain_question(record["answer"]) == plain_question(asked):
        raise ValueError(f"{record.place} holds the question in place of an answer. Pass the answers' file.")
    label, shown = record.values.get("label"), images.matches(str(record.values.get("image")))
    if (
        plain_question(asked) not in plain_question(record.values.get("question", asked))
        or ((shown or IMAGE_FILE.search(str(record.values.get("image")))) and item.image not in shown)
        or (label != record["answer"] and as_label(label) not in (None, item.truth))
    ):
        raise ValueError(f"{record.place} does not answer the truth's '{asked}'. Use the matching split and order.")


class YesNo(Benchmark):
    """Yes is the positive class. An answer that is neither yes nor no is wrong."""

    name, headline = "yes/no", "accuracy"
    shown = ("accuracy", "precision", "recall", "f1", "yes_ratio")

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self.items = list(items)
        self.ids: list[str | None] = []

    def read_questions(self, truth: Sequence[Path]) -> None:
        """Each of several files, such as POPE's splits, also gets an accuracy of its own."""
        self.files = truth
        for path in truth:
            split = re.sub(r"\W", "_", path.stem) if len(truth) > 1 else ""
            for row in read_records(path, COLUMNS):
                label = read_label(row["label"], row.place)
                self.items.append(Item(row.text("image"), row.text("question") + SHORT_ANSWER, label, split))
                self.ids.append(plain_id(str(row.values["id"])) if "id" in row.values else None)

    def pair_by_content(self, answers: Sequence[Record], images: ImageNames) -> Answered | None:
        """By image and question, if every answer gives both and finds an item that is still free."""
        free = defaultdict(list)
        for item in reversed(self.items):
            free[item.image, plain_question(item.prompt)].append(item)
        answered = []
        for record in answers:
            key = images.only_match(str(record.values.get("image"))), plain_question(record.values.get("question"))
            if not free.get(key):  # type: ignore[arg-type]
                return None
            answered.append((free[key].pop(), record["answer"]))  # type: ignore[index]
        return answered

    def read_answers(self, path: Path) -> Answered:
        """Answers pair with questions by image and text, by `question_id`, or else by their order."""
        answers = read_replies(path, ANSWER_COLUMNS)
        images = ImageNames({item.image: item.image for item in self.items})
        ids = {name: item for name, item in zip(self.ids, self.items, strict=True) if name is not None}
        answered = self.pair_by_content(answers, images)
        if not answered and len(ids) == len(self.items) and all("id" in record.values for record in answers):
            answered = pair_by_id(answers, ids)
        if not answered:
            answers = in_order(answers)
            is_unique = len({item.prompt for item in self.items}) == len(self.items)
            is_telling = "question" in answers[0].values and (is_unique or len(answers) >= FEWEST_TELLING)
            is_short = len(answers) < len(self.items) and not is_telling
            if is_short or len(answers) > len(self.items):
                raise ValueError(
                    f"{path} has {len(answers)} answers for {len(self.items)} questions, which order alone cannot "
                    "pair. Give each its question_id, or use the matching truth."
                )
            answered = [(item, record["answer"]) for item, record in zip(self.items, answers, strict=False)]
        for record, (item, _) in zip(answers, answered, strict=True):
            check_pair(record, item, images)
        is_truth = any(map(path.samefile, self.files))
        if is_truth and all(record.values.get("label") == record["answer"] for record in answers):
            raise ValueError(f"{path} is the truth, and has no other answers. Pass the model's as --answers.")
        return answered

    def parse(self, answer: str, question: str = "") -> str | None:
        return plain_reading(answer, question)

    def invented(self, item: Item, answer: str) -> list[tuple[int, int]]:
        return [] if self.parse(answer, item.prompt) == item.truth else [(0, len(answer))]

    def tally(self, answered: Answered) -> Counter[str]:
        counts: Counter[str] = Counter()
        for item, answer in answered:
            said = self.parse(answer, item.prompt)
            counts.update(asked=1, right=said == item.truth, said_yes=said == "yes", is_yes=item.truth == "yes")
            if item.kind:
                counts.update({f"{item.kind}.asked": 1, f"{item.kind}.right": int(said == item.truth)})
            counts.update(
                hits=said == item.truth == "yes",
                unparsed=bool(answer.strip()) and plain_reading(answer, item.prompt) != (said or ""),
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
        self.read_questions(truth)

    def parse(self, answer: str, question: str = "") -> str:
        return "no" if {"No", "no", "not"} & set(answer.split(".")[0].replace(",", "").split(" ")) else "yes"
