"""The things that a caption says are in view.

It shares a dictionary with the self-check, but no grammar: a judge with the method's blind spots would flatter it.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from ....modeling.check import things as dictionary
from ....modeling.check.things import DETERMINERS, FUNCTION_WORDS, PREPOSITIONS, SINGULAR_DETERMINERS, look_up, word_set
from ...words import singular
from ..mentions import Mention
from .taxonomy import Taxonomy

WORD = re.compile(r"[^\W_]+(?:-[^\W_]+)*|['’](?:s|t)\b|[^\w\s*]|\n")
QUOTED = re.compile(r'(?<!\d)"[^"\n]*"|“[^”\n]*”')
PICTURED = re.compile(
    r"\b(logo|design|pattern|print|icon|outline|graphic|(small|printed) (image|picture))s? (of|featuring|depicting)"
    r"\b[^.;:\n]*"
)
IDIOM = re.compile(
    r"\b(made (out )?(of|from|with) \w+(( or | and |, )\w+)*|(at|fac(es|ing)|from|into|of|on|to(wards?)?) the camera"
    r"|(natural|artificial|ambient|sun|day|soft|warm|diffused?|bright|of|reflects?|the) light"
    r"|(bird|eye)['’]?s?[- ]eye|batter['’]s box|on board|zebra crossings?"
    r"|(is|are) an? (bright|dark|deep|light|vibrant|pale) orange(?=[.,])"
    r"|signs? of|shades? of)\b",
    re.IGNORECASE,
)
QUESTION = re.compile(r"(?<![^.!?\n])[^.!?\n]*\?")
LONGEST_NAME = 4
GRAMMAR = FUNCTION_WORDS | word_set("""
    no not any nor neither without only without lack absence instead rather except cannot never 't ’t either
""")
BEFORE_VERB = word_set("to can could may might must will would should they it he she we you who that which also not")
ADJECTIVES = word_set("""
    orange salmon olive peach lime lavender violet rose mint cherry chocolate coffee wine plum amber coral lemon rust
    adult baby individual human plush remote light key
""")
MATERIALS = word_set("glass stone cloth rock wire paper cardboard")  # Things only with a count: "a glass".
VERBS = word_set("""
    adorn appear bear block border catch cover cross curl decorate display drink face feature fill float fly form frame
    gaze graze hang hold lean lie line look move park pass perch play point pose rest ride roll run show sit sleep stand
    stop stretch support surround swing top tower travel wait walk watch wave wear
""")
BODY = word_set("arm back beak chest coat ear foot hand head hoof horn leg mane mouth neck nose paw tail trunk tusk")
ENDS_NO_COMPOUND = word_set("play sleep close cut hang lean left lie present rest right set sit wait")
KIN = word_set("adult baby calf family father individual mother")  # Beside an animal, these may be more of its kind.
TOYS = word_set("stuffed plush toy")

# What follows these is absent, a likeness or a use, unless it is pointed at: "the bench", "his hat".
DENYING = re.compile(
    r"\b(no|without|neither|nor|lacks?|lacking|(absence|devoid|free|instead|shape|reminiscent|typical|out) of"
    r"|rather than|shaped like|resembl\w+|similar to|as if|as opposed to|not(?! only| just)|never|cannot|(?<=['’])t"
    r"|(used|designed|suitable|ideal|perfect|meant|intended|known|space|room|place) (for|to|in|by)|for \w+ing)\s"
)
CLAUSE_END = re.compile(
    r"[.;:!\n()]|\b(but|although|though|while|whereas|except|only|just|however|yet|besides|apart|aside|other than"
    r"|there|which|because|so|it|they|he|she)\b"
)
LIST_GOES_ON = re.compile(r"( ?(,|or|nor|and|such as|like|of|including) )+")
IS_ABSENT = re.compile(
    r" ?((is|are|was|were) (absent|missing|nowhere)|((is|are|was|were) not|(isn|aren|can) ['’]t|cannot)"
    r" (be )?(visible|present|shown|seen|pictured|there|in (the|this) (image|picture|photo|scene|frame)))"
)
DEFINITE = word_set("the this these those his her its their 's ’s")


@cache
def nouns() -> dict[str, str]:
    path = Path(dictionary.__file__).with_name(dictionary.WORD_LIST)
    return dictionary.read_word_list(path.read_text(encoding="utf-8"))


def is_content(word: str) -> bool:
    return word[:1].isalpha() and word not in GRAMMAR


class Caption:
    def __init__(self, text: str, taxonomy: Taxonomy) -> None:
        self.taxonomy = taxonomy
        if QUOTED.fullmatch(text.strip()):  # The caption itself is in quotation marks.
            text = re.sub('["“”]', " ", text)
        for pattern in (QUOTED, PICTURED, IDIOM, QUESTION):
            text = pattern.sub(lambda match: "#".ljust(len(match[0])), text)
        self.tokens = list(WORD.finditer(text))
        self.words = [token[0].lower() for token in self.tokens]

    def word(self, index: int) -> str:
        return self.words[index] if 0 <= index < len(self.words) else ""

    def phrase_start(self, index: int) -> int:
        """Where the run of content words that holds a word begins."""
        while is_content(self.word(index - 1)):
            index -= 1
        return index

    def is_noun(self, word: str) -> bool:
        return is_content(word) and bool(self.taxonomy.find([word]) or look_up(word, nouns()))

    def is_plural(self, word: str) -> bool:
        known = look_up(word, nouns())
        return known.plural if known else self.taxonomy.find([word]) not in (word, None)

    def is_doubtful(self, word: str) -> bool:
        """Whether a word is mostly a verb or an adjective."""
        known = look_up(word, nouns())
        return word in ADJECTIVES or bool(known and known.doubtful)

    def is_verb(self, index: int) -> bool:
        """Of a word after a noun: "a dog sleeps" and "two dogs play", but not "the dog bowls"."""
        word = self.word(index)
        opener = self.word(self.phrase_start(index) - 1)
        if self.is_plural(self.word(index - 1)) or self.word(index + 1) in ("a", "an", "the", "his", "her", "their"):
            return True
        if word.endswith("ing"):
            return word not in self.taxonomy.everyday and word not in ("setting", "ceiling", "lighting")
        if word.endswith("s") and not word.endswith("ss"):
            is_verb_like = singular(word, VERBS) in VERBS or (self.is_doubtful(word) and not self.taxonomy.find([word]))
            return opener in SINGULAR_DETERMINERS or is_verb_like
        return False

    def qualifies_next(self, stop: int) -> bool:
        """Whether the words before `stop` only qualify a later noun: "a bus stop", "an orange and white cat"."""
        word, after = self.word(stop - 1), self.word(stop)
        if self.is_noun(after) and not self.is_verb(stop):
            return after not in ENDS_NO_COMPOUND
        if word not in ADJECTIVES or self.is_plural(word):
            return False
        if after in (",", "and", "or"):
            return is_content(self.word(stop + 1)) and not self.is_noun(self.word(stop + 1))
        return is_content(after) and not after.endswith(("s", "ing")) and self.is_noun(self.word(stop + 1))

    def stands_as_noun(self, start: int, stop: int) -> bool:
        word, before = self.word(stop - 1), self.word(start - 1)
        opener = self.word(self.phrase_start(start) - 1)
        is_counted = opener in DETERMINERS or opener.isdigit() or opener in ("no", "any")
        follows_word = self.tokens[start - 1][0].islower() or (
            is_content(before) and word not in self.taxonomy.everyday
        )
        if start and self.tokens[start][0].istitle() and follows_word:
            return word in self.taxonomy.everyday and not self.is_doubtful(word) and is_counted  # Or it is a name.
        if stop - start > 1:
            return True
        if singular(word, BODY) in BODY and (opener == "its" or word not in ("coat", "coats", "trunk")):
            return False
        if self.is_noun(before) and not self.is_doubtful(before) and self.is_verb(start):
            return self.word(start - 2) != "" and before.endswith(("ing", "s")) and not self.taxonomy.find([before])
        if self.word(stop) in ("a", "an", "the") or (word in MATERIALS and not is_counted):
            return False
        if self.is_doubtful(word) or before in BEFORE_VERB:
            is_listed = self.is_plural(word) and before not in BEFORE_VERB
            return is_counted or is_listed or (before not in BEFORE_VERB and self.is_bare_label(start, stop))
        return True

    def is_bare_label(self, start: int, stop: int) -> bool:
        """As in "- Sink:" or "a toilet, sink and mirror"."""
        opener = self.word(self.phrase_start(start) - 1)
        is_listed = opener in ("", ",", "and", "-", ".", "\n") and self.word(stop) in ("", ",", ".", "and", ":", "\n")
        return is_listed and self.word(stop - 1) not in ADJECTIVES

    def speaks_of_animals(self) -> bool:
        return any(
            "animal" in self.taxonomy.lineage(self.taxonomy.find([word]) or "") for word in set(self.words) - KIN
        )

    def names(self) -> Iterator[tuple[str, int, int]]:
        """Each noun phrase's thing, and its words' indices. The longest known name wins."""
        start = 0
        while start < len(self.words):
            stops = range(min(start + LONGEST_NAME, len(self.words)), start, -1)
            found = ((self.taxonomy.find(self.words[start:stop]), stop) for stop in stops)
            name, stop = next((pair for pair in found if pair[0] and self.can_begin(start, pair[1])), (None, start + 1))
            if name in KIN and self.speaks_of_animals():
                name = None
            if name and self.stands_as_noun(start, stop) and not self.qualifies_next(stop):
                is_toy = TOYS & set(self.words[self.phrase_start(start) : start])
                yield "teddy bear" if is_toy and "animal" in self.taxonomy.lineage(name) else name, start, stop
            start = stop

    def can_begin(self, start: int, stop: int) -> bool:
        """A name of several words must not swallow a verb: "the bus stops"."""
        if stop - start == 1:
            return is_content(self.words[start]) or (self.words[start] == "can" and self.word(stop) in PREPOSITIONS)
        return self.word(self.phrase_start(start) - 1) not in SINGULAR_DETERMINERS or not self.is_plural_name(
            start, stop
        )

    def is_plural_name(self, start: int, stop: int) -> bool:
        return self.taxonomy.find(self.words[start:stop]) != " ".join(self.words[start:stop])

    def text(self, start: int, stop: int) -> str:
        return " ".join(self.words[start:stop]) + " "

    def claims(self) -> Iterator[Mention]:
        """A denial reaches the next thing in its clause, and the things that are listed with that one."""
        previous = 0
        was_denied = had_article = False
        for name, start, stop in self.names():
            opening = self.phrase_start(start)
            gap = self.text(previous, start)
            denial = [*DENYING.finditer(CLAUSE_END.split(gap)[-1])][-1:]
            determiner = self.word(opening - 1) if opening > previous else ""
            if denial:
                had_article = determiner in ("a", "an")
                is_denied = reaches(denial[0], self.words[max(opening, previous) : start])
            else:
                is_denied = was_denied and continues_list(gap, determiner, had_article)
            was_denied = is_denied and determiner not in DEFINITE
            previous = stop
            if not was_denied and not IS_ABSENT.match(self.text(stop, stop + 7)):
                yield Mention(name, self.tokens[start].start(), self.tokens[stop - 1].end())


def has_predicate(words: Sequence[str]) -> bool:
    return bool(set(words) & ({"is", "are", "has", "have"} | PREPOSITIONS - {"of", "like", "as", "including"}))


def continues_list(gap: str, determiner: str, had_article: bool) -> bool:
    """As in "no dog or cat" and "without a hat and a coat", but not "no dog and a cat" or "a hat, and holds a cat"."""
    if not (joiner := LIST_GOES_ON.match(gap)) or CLAUSE_END.search(gap) or has_predicate(gap.split()):
        return False
    if determiner not in DETERMINERS - {"other"}:
        return True
    return gap[joiner.end() :].split()[:1] == [determiner] and (had_article or "or" in joiner[0])


def reaches(denial: re.Match[str], qualifiers: Sequence[str]) -> bool:
    """The dog is denied by "no visible dogs" and "does not show a dog", but not by "no shade for a dog"."""
    between = denial.string[denial.end() :].split()
    between = between[: len(between) - len(qualifiers)]
    if denial[1].startswith(("not", "never", "cannot")) or denial[1] == "t":
        return not set(between) & {",", "and", *PREPOSITIONS - {"of", "like", "as"}}
    return not has_predicate(between)


def find_claims(text: str, taxonomy: Taxonomy) -> list[Mention]:
    return list(Caption(text, taxonomy).claims())
