"""Words and sentences of English captions, without a part-of-speech tagger."""

import re
from collections import Counter
from collections.abc import Container

from ..modeling.features.guard import FULL_STOPS, find_repeat

SENTENCE_END = re.compile(rf"(?<!\d)[{FULL_STOPS}]+(?=\s)|[。！？](?=.)|(?<=\S)\n")
TOKEN = re.compile(r"\w+(?:[-/]\w+)*|'\w+|\S")
ARTICLES = {"a", "an", "the", "of", "his", "her", "their"}
IRREGULAR = {"mice": "mouse", "geese": "goose", "children": "child", "grandchildren": "grandchild"}
PLURALS = [("s", ""), ("es", ""), ("ies", "y"), ("ves", "f"), ("ves", "fe"), ("men", "man")]


def singular(word: str, known: Container[str]) -> str:
    """The known noun that a word is the plural of, or else the word."""
    forms = [word, IRREGULAR.get(word, word)]
    forms += [word.removesuffix(end) + stem for end, stem in PLURALS if word.endswith(end)]
    hisses = word.endswith(("ses", "xes", "zes", "ches", "shes", "oes"))  # So that "cares" is no car.
    return next((form for form in forms if form in known and (hisses or form + "es" != word)), word)


def sentence_ends(text: str) -> list[int]:
    """Where a caption can be cut. A list's numbers end no sentence."""
    return [match.end() for match in SENTENCE_END.finditer(text.rstrip())] + [len(text)]


def phrases(text: str) -> list[tuple[str, ...]]:
    """Each run of four words."""
    words = re.findall(r"\w+", text.lower())
    return [tuple(words[start : start + 4]) for start in range(len(words) - 3)]


def is_looping_caption(text: str) -> bool:
    """Whether the loop guard would end a caption, and it has some sentence three times."""
    if find_repeat(text) is None:
        return False
    sentences = Counter(" ".join(part.lower().split()) for part in re.split(f"[{FULL_STOPS}\n]+", text))
    return any(count >= 3 for sentence, count in sentences.items() if sentence)
