"""`custom` for captions: CHAIR's metrics, on the things that a caption claims and that the user's lists can judge."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...words import TOKEN, singular
from ..base import Answered, Item
from ..chair import Captions, caption_counts
from ..mentions import Mention
from ..objects import Wanted, read_objects
from .claims import ADJECTIVES, MATERIALS, TOYS, find_claims, nouns
from .taxonomy import COMMON, VAGUE, Taxonomy

MINOR_SHARE = 1 / 3  # A part or a garment is judged if this share of the rows lists it.
RARE_SHARE = 0.1  # In free lists, more than this share of the names stand in only one row.
PARTS_OF_A_NAME = re.compile(r"\s(?:and|&|with|of|on|in|or)\s|[/+]")
PORTIONS = ("slice", "piece", "pile", "stack")
COUNTS = re.compile(r"\(.*?\)|\b(x ?)?\d+( ?x)?(?![\w-])")


class OwnObjects(Captions):
    def __init__(self, truth: Sequence[Path], synonyms: Path | None = None, wanted: Wanted = None) -> None:
        self.taxonomy = Taxonomy(synonyms)
        self.claims = lru_cache(4096)(lambda text: find_claims(text, self.taxonomy))
        objects, files = read_objects(truth, lambda text: [claim.name for claim in self.claims(text)], wanted)
        learnt = {name: list(self.learn(name)) for name in sorted(set().union(*objects.values()))}
        self.claims.cache_clear()
        things = {image: frozenset(t for name in names for t in learnt[name]) for image, names in objects.items()}
        self.set_truth(things, files)
        self.judged = self.taxonomy.listed | self.tracked_things()

    def tracked_things(self) -> set[str]:
        """The things whose absence from a row means that they are not in its image.

        Rows that keep to a fixed set of classes track those. Free lists track all everyday things, but are
        careless of parts, clothing and scenery.
        """
        taxonomy = self.taxonomy
        rows = Counter(thing for item in self.items for thing in {taxonomy.things[name] for name in item.truth})
        rare = [thing for thing, count in rows.items() if count == 1 and COMMON not in taxonomy.lineage(thing)]
        if len(rare) <= RARE_SHARE * len(rows):
            return set(rows)
        everyday = {taxonomy.things[name] for name in taxonomy.everyday}
        often = {thing for thing, count in rows.items() if count >= MINOR_SHARE * len(self.items)}
        return often | {thing for thing in everyday if not (taxonomy.is_minor(thing) or taxonomy.is_vague(thing))}

    def learn(self, entry: str) -> Iterator[str]:
        """The things in one entry of a list, less counts and adjectives. Names that are new join the taxonomy."""
        taxonomy = self.taxonomy
        entry = " ".join(COUNTS.sub(" ", entry.lower().replace("_", " ")).split()).strip(".")
        if not taxonomy.find([entry]) and len(parts := PARTS_OF_A_NAME.split(entry)) > 1:
            yield from (thing for part in parts for thing in self.learn(part))
            return
        words = re.sub(r"['’]s\b", "", entry).split()
        if len(words) > 1 and words[-1].rstrip("s") in PORTIONS:
            words.pop()
        while len(words) > 1 and not taxonomy.find(words) and self.is_adjective(words[0], words[-1]):
            words.pop(0)
        if self.is_list(words):
            yield from (self.add_name([word]) for word in words)
        elif words:
            yield self.add_name(words)

    def is_adjective(self, word: str, head: str) -> bool:
        is_noun = self.taxonomy.find([word]) or word in nouns()
        is_known = self.taxonomy.find([head]) or word in ADJECTIVES or word.rstrip("s") in ("a", "an", "the", "two")
        return bool(is_known) and word not in TOYS and (not is_noun or word in ADJECTIVES | MATERIALS)

    def is_list(self, words: list[str]) -> bool:
        """Commas are missing from "cat dog" and "cup fork knife", but a "dog bowl" is a bowl."""
        lineages = [self.taxonomy.lineage(self.taxonomy.find([word]) or "") for word in words]
        if len(words) < 2 or self.taxonomy.find(words) or not all(COMMON in lineage for lineage in lineages):
            return False
        return len(words) > 2 or bool(lineages[-1] & {"animal", "person"})

    def add_name(self, words: list[str]) -> str:
        """A new compound is a kind of its last noun."""
        taxonomy = self.taxonomy
        head = taxonomy.find(words[-1:]) or singular(words[-1], nouns())
        name = taxonomy.find(words) or " ".join([*words[:-1], head])
        if name not in taxonomy.things:
            taxonomy.add([name], [VAGUE] if name in nouns() else [])  # The dictionary knows it, but as no thing.
        is_figurative = bool(taxonomy.lineage(head) & {"animal", "person"}) and name in taxonomy.everyday  # A hot dog.
        if len(words) > 1 and not is_figurative:
            taxonomy.parents[taxonomy.things[name]].add(head)
        if TOYS & set(words[:-1]):
            taxonomy.parents[taxonomy.things[name]].add("teddy bear" if "animal" in taxonomy.lineage(head) else "toy")
        taxonomy.everyday.add(name)
        return taxonomy.things[name] if taxonomy.things[name] in taxonomy.listed else name

    def verdicts(self, item: Item, text: str) -> Iterator[tuple[Mention, set[str] | None]]:
        """Each claim with the listed things that bear it out, or None where the list cannot tell."""
        taxonomy = self.taxonomy
        compounds: dict[str, str] = {}
        for claim in self.claims(text):
            name = compounds.get(claim.name, claim.name)  # After "a teddy bear", "the bear" is that one.
            if " " in name and re.search(rf"\b[Tt]he (\w+ )?{re.escape(name.split()[-1])}", text[claim.stop :]):
                compounds[name.split()[-1]] = name
            names = {name, claim.name, self.plain_name(name)}
            support = {thing for thing in item.truth if any(taxonomy.may_be(one, thing) for one in names)}
            yield claim._replace(name=name), support if support or self.can_judge(name) else None

    def plain_name(self, name: str) -> str:
        """A compound that only WordNet knows says no more than its last noun: a "flightless bird" is a bird."""
        head = self.taxonomy.find(name.split()[-1:])
        is_literal = head and name not in self.taxonomy.everyday and self.taxonomy.may_be(name, head)
        return head if head and is_literal else name

    def can_judge(self, name: str) -> bool:
        thing = self.taxonomy.things[name]
        is_common = COMMON in self.taxonomy.lineage(thing) and not self.taxonomy.is_vague(thing)
        is_role = thing == "person" and name not in self.taxonomy.everyday  # A "file manager" is nobody.
        return (is_common or thing in self.judged) and not is_role

    def invented(self, item: Item, answer: str) -> list[tuple[int, int]]:
        return [(claim.start, claim.stop) for claim, support in self.verdicts(item, answer) if support == set()]

    def tally(self, answered: Answered) -> Counter[str]:
        ((item, text),) = answered
        judged = [(claim, support) for claim, support in self.verdicts(item, text) if support is not None]
        wrong = [self.taxonomy.things[claim.name] for claim, support in judged if not support]
        correct = len(set().union(*(support for _, support in judged)))
        counts = Counter(hallucinating=bool(wrong), wrong=len(wrong), mentions=len(judged), present=len(item.truth))
        counts += Counter(named=correct + len(set(wrong)), correct=correct)
        return counts + caption_counts(text, len(TOKEN.findall(text)))

    def score(self, answered: Answered) -> dict[str, Any]:
        """`unjudged` gives each thing that no list could settle, with the number of captions that claim it."""
        unjudged = Counter(
            name
            for item, text in answered
            for name in sorted({claim.name for claim, support in self.verdicts(item, text) if support is None})
        )
        return super().score(answered) | {"unjudged": dict(unjudged.most_common())}
