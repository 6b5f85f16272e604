"""Which names mean the same thing, and which thing is a kind of which."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ....plumbing.tables import read_text
from ...words import singular

COMMON = "@common"
MINOR = "@minor"
MAJOR = "@major"
VAGUE = "@vague"


def split_names(text: str) -> list[str]:
    return [" ".join(name.lower().split()) for name in text.split(",") if name.strip()]


class Taxonomy:
    """The built-in lists, then the user's synonyms. A later line takes a word away from an earlier one."""

    def __init__(self, synonyms: Path | None = None) -> None:
        self.things: dict[str, str] = {}  # By each of its names.
        self.parents: dict[str, set[str]] = defaultdict(set)
        self.everyday: set[str] = set()
        self.listed: set[str] = set()  # The things of the user's synonyms.
        for name in ("wordnet.txt", "everyday.txt"):
            for line in Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines():
                names, _, parents = line.partition(":")
                if line and not line.startswith("#"):
                    self.add(split_names(names), split_names(parents))
                    self.everyday.update(split_names(names) if name == "everyday.txt" else ())
        for line in read_text(synonyms).splitlines() if synonyms else ():
            self.add_synonyms(split_names(line.replace(";", ",").replace("\t", ",")))

    def add(self, names: list[str], parents: Iterable[str] = ()) -> None:
        self.things |= dict.fromkeys(names, names[0])
        self.parents[names[0]].update(parents)

    def add_synonyms(self, names: list[str]) -> None:
        if names:
            thing = self.things.get(names[0], names[0])
            self.add([thing, *names])
            self.everyday.update(names)
            self.listed.add(thing)

    def find(self, words: Iterable[str]) -> str | None:
        """The known name that some words are, in the singular or the plural."""
        phrase = " ".join(words)
        forms = (singular(phrase, self.everyday), singular(phrase, self.things))
        if forms[0] in self.everyday:  # So that "papers" and "chairs" mean what their singulars do.
            return forms[0]
        return forms[1] if forms[1] in self.things else None

    def lineage(self, name: str) -> set[str]:
        """A thing, and all that it is a kind of."""
        found: set[str] = set()
        todo = [name]
        while todo:
            thing = self.things.get(word := todo.pop(), word)
            if thing not in found:
                found.add(thing)
                todo += self.parents.get(thing, ())
        return found

    def is_minor(self, name: str) -> bool:
        return self.lineage(name) & {MINOR, MAJOR} == {MINOR}

    def is_vague(self, thing: str) -> bool:
        return VAGUE in self.parents[thing]

    def may_be(self, first: str, second: str) -> bool:
        """Whether one is the other or a kind of it. A list that says "dog" cannot refute "animal" or "poodle"."""
        return self.things[first] in self.lineage(second) or self.things[second] in self.lineage(first)
