"""CHAIR: how often captions name objects that are not there."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...inference.image_names import ImageNames, image_key
from ...modeling.features.guard import find_repeat
from ...plumbing.replies import read_replies
from ..words import is_looping_caption, phrases
from .answers import pair_by_id
from .base import IMAGE_COLUMN, Answered, Benchmark, Item, harmonic_mean, percent
from .mentions import Lexicon
from .objects import Wanted, read_objects

PROMPT = "Please help me describe the image in detail."


def caption_counts(text: str, length: int) -> Counter[str]:
    repeating = find_repeat(text) is not None
    counts = Counter(captions=1, tokens=length, looping=is_looping_caption(text), repeating=repeating)
    own = phrases(text)
    return counts + Counter(phrases=len(own), repeated_phrases=len(own) - len(set(own)))


def caption_metrics(counts: Mapping[str, Any]) -> dict[str, Any]:
    shares = {name: percent(counts[name], counts["captions"]) for name in ("looping", "repeating")}
    shares["repeated_phrases"] = percent(counts["repeated_phrases"], counts["phrases"])
    return {"length": percent(counts["tokens"], counts["captions"]) / 100, **shares}


class Captions(Benchmark):
    """CHAIR's metrics. A subclass reads the captions."""

    name, headline, recall, max_new_tokens = "chair", "chair_s", "recall", 512
    shown = ("chair_s", "chair_i", "recall", "f1", "length", "looping")

    def set_truth(self, objects: Mapping[str, frozenset[str]], files: Mapping[str, str]) -> None:
        self.by_key = {key: Item(files.get(key, key), PROMPT, names) for key, names in objects.items()}
        self.items = list(self.by_key.values())

    def read_answers(self, path: Path) -> Answered:
        """An answer names its image by the truth's name or id, or by a path that fits only one of them."""
        names = ImageNames({key: item.image for key, item in self.by_key.items()})

        def find_key(name: str) -> str:
            known = [key for key in (name, image_key(name)) if key in self.by_key]
            return known[0] if known else names.only_match(name) or name

        return pair_by_id(
            read_replies(path, {"id": ("image_id", *IMAGE_COLUMN, "id", "question_id")}), self.by_key, find_key
        )

    def metrics(self, counts: Mapping[str, Any]) -> dict[str, Any]:
        recall, precision = percent(counts["correct"], counts["present"]), percent(counts["correct"], counts["named"])
        return {
            "chair_s": percent(counts["hallucinating"], counts["captions"]),
            "chair_i": percent(counts["wrong"], counts["mentions"]),
            "invented": percent(counts["named"] - counts["correct"], counts["captions"]),
            "recall": recall,
            "precision": precision,
            "f1": harmonic_mean(precision, recall),
            **caption_metrics(counts),
        }


class Chair(Captions):
    """With the official scorer's reading."""

    def __init__(self, truth: Sequence[Path], synonyms: Path | None = None, wanted: Wanted = None) -> None:
        self.lexicon = lexicon = Lexicon(synonyms)
        objects, files = read_objects(truth, lambda text: [found.name for found in lexicon.read(text)[0]], wanted)
        self.set_truth({image: lexicon.canonical(sorted(names)) for image, names in objects.items()}, files)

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
