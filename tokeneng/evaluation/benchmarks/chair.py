"""CHAIR: how often captions name objects that are not there."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...modeling.guard import find_repeat
from ..tables import read_records
from ..words import is_looping_caption
from .base import ANSWER_COLUMN, IMAGE_COLUMN, Answered, Benchmark, Item, harmonic_mean, pair_by_id, percent
from .mentions import Lexicon
from .objects import image_key, read_objects

PROMPT = "Please help me describe the image in detail."


def caption_counts(text: str, length: int) -> Counter[str]:
    repeating = find_repeat(text) is not None
    return Counter(captions=1, tokens=length, looping=is_looping_caption(text), repeating=repeating)


def caption_metrics(counts: Mapping[str, Any]) -> dict[str, Any]:
    shares = {name: percent(counts[name], counts["captions"]) for name in ("looping", "repeating")}
    return {"length": percent(counts["tokens"], counts["captions"]) / 100, **shares}


class Chair(Benchmark):
    name, headline, recall, max_new_tokens = "chair", "chair_s", "recall", 512
    shown = ("chair_s", "chair_i", "recall", "f1", "length", "looping")

    def __init__(self, truth: Sequence[Path], synonyms: Path | None = None) -> None:
        self.lexicon = Lexicon(synonyms)
        objects, files = read_objects(truth, self.lexicon)
        self.by_key = {key: Item(files.get(key, key), PROMPT, names) for key, names in objects.items()}
        self.items = list(self.by_key.values())

    def read_answers(self, path: Path) -> Answered:
        columns = {"id": ("image_id", *IMAGE_COLUMN, "id"), "answer": ("caption", *ANSWER_COLUMN)}
        return pair_by_id(read_records(path, columns), self.by_key, image_key)

    def invented(self, item: Item, answer: str) -> list[tuple[int, int]]:
        return [
            (mention.start, mention.stop) for mention in self.lexicon.read(answer)[0] if mention.name not in item.truth
        ]

    def tally(self, answered: Answered) -> Counter[str]:
        ((item, text),) = answered
        mentions, length = self.lexicon.read(text)
        named, wrong = {mention.name for mention in mentions}, sum(m.name not in item.truth for m in mentions)
        counts = Counter(hallucinating=wrong > 0, wrong=wrong, mentions=len(mentions), present=len(item.truth))
        return counts + Counter(named=len(named), correct=len(named & item.truth)) + caption_counts(text, length)

    def metrics(self, counts: Mapping[str, Any]) -> dict[str, Any]:
        recall, precision = percent(counts["correct"], counts["present"]), percent(counts["correct"], counts["named"])
        return {
            "chair_s": percent(counts["hallucinating"], counts["captions"]),
            "chair_i": percent(counts["wrong"], counts["mentions"]),
            "recall": recall,
            "precision": precision,
            "f1": harmonic_mean(precision, recall),
            **caption_metrics(counts),
        }
