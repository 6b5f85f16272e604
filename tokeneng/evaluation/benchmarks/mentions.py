"""Finding COCO objects in a caption, by CHAIR's rules (Rohrbach et al., arXiv 1809.02156)."""

import hashlib
import urllib.request
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ...plumbing.files import replace_text
from ...plumbing.tables import read_text
from ..words import ARTICLES, TOKEN, singular

SYNONYMS_URL = "https://raw.githubusercontent.com/LisaAnne/Hallucination/6e4d33c4bedf6dfcd24c61bf527f40714717be47/data/synonyms.txt"
SYNONYMS_SHA256 = "b685537b36fe21b791c87151b96a991ceb582edff19f3da204dcc7a7905502f2"
ANIMALS = ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe", "animal", "cub")
# Pairs of words that count as their second, as their first, or as nothing.
PAIRS = {f"{age} {animal}": animal for age in ("baby", "adult") for animal in ANIMALS}
PAIRS |= {"passenger jet": "jet", "passenger train": "train", "toilet seat": "toilet"}
PAIRS |= dict.fromkeys(["home plate", "train track", "motor bike"], "")
# The official scorer's tagger reduces these verb forms to an object's name.
VERBS = {"seated": "seat", "skiing": "ski", "skateboarding": "skateboard", "snowboarding": "snowboard", "tied": "tie"}
# Its lemmatiser misses these plurals. Published scores reflect that, so ours do too.
MISSED = {"men", "vases"}


class Mention(NamedTuple):
    name: str
    start: int
    stop: int


def default_synonyms() -> Path:
    """CHAIR's word list states no licence, so it is downloaded once in place of being shipped."""
    from huggingface_hub import cached_assets_path

    path = cached_assets_path("tokeneng", "chair") / "synonyms.txt"
    if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != SYNONYMS_SHA256:
        remedy = f"Save {SYNONYMS_URL} yourself, and pass it as --synonyms."
        try:
            with urllib.request.urlopen(SYNONYMS_URL, timeout=30) as response:
                content = response.read(1_000_000)
        except OSError as error:
            raise OSError(f"CHAIR's word list could not be downloaded ({error}). {remedy}") from None
        if hashlib.sha256(content).hexdigest() != SYNONYMS_SHA256:
            raise OSError(f"The download of CHAIR's word list has the wrong hash. {remedy}")
        replace_text(path, content.decode())
    return path


class Lexicon:
    """A word list: each line is an object's name, then its other names, with commas between."""

    def __init__(self, path: Path | None) -> None:
        self.names: dict[str, str] = {}
        self.words = {word for pair in PAIRS for word in pair.split()}
        for line in read_text(path or default_synonyms()).splitlines():
            self.add([" ".join(entry.lower().split()) for entry in line.split(",") if entry.strip()])
        # In the official scorer these never match, for a stray space, a capital or a third word.
        if {"cheesecake", "iphone", "motor bike"} <= self.names.keys():
            del self.names["cheesecake"], self.names["iphone"]
            self.names.pop("stove top oven", None)
        if not self.names:
            raise ValueError(
                f"{path} lists no objects. Give each a line: its name, then its synonyms, with commas between."
            )

    def add(self, entries: list[str]) -> None:
        self.names |= dict.fromkeys(entries, entries[0]) if entries else {}
        self.words.update(word for entry in entries for word in entry.split())

    def canonical(self, objects: Iterable[str]) -> frozenset[str]:
        """The list's names for some objects. It learns those that it lacks."""
        found = set()
        for name in objects:
            plain = " ".join(singular(word, self.words) for word in name.lower().replace("_", " ").split())
            if plain in self.names:
                found.add(self.names[plain])
            elif len(listed := self.read(plain)[0]) >= len(plain.split()):  # Known names with only spaces between them.
                found.update(mention.name for mention in listed)
            else:
                self.add([plain])
                found.add(plain)
        return frozenset(found)

    def lemma(self, word: str, before: str) -> str:
        if word in VERBS and word not in self.words and before not in ARTICLES:
            return VERBS[word]
        return word if word in MISSED else singular(word, self.words)

    def read(self, caption: str) -> tuple[list[Mention], int]:
        """The objects that a caption names, and its length in tokens."""
        tokens, units, index = list(TOKEN.finditer(caption)), [], 0
        words = [token[0].lower() for token in tokens]
        words = [self.lemma(word, before) for before, word in zip(["", *words], words, strict=False)]
        while index < len(words):
            phrases = (" ".join(words[index : index + size]) for size in (3, 2))
            phrase = next((one for one in phrases if one in PAIRS or one in self.names), words[index])
            size = phrase.count(" ") + 1
            units.append(Mention(PAIRS.get(phrase, phrase), tokens[index].start(), tokens[index + size - 1].end()))
            index += size
        ignored = "seat" if any(unit.name == "toilet" for unit in units) else ""
        named = [unit for unit in units if unit.name in self.names and unit.name != ignored]
        return [unit._replace(name=self.names[unit.name]) for unit in named], len(units)
