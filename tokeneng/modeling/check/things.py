"""Finding the things that a sentence names."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple


def word_set(text: str) -> set[str]:
    return set(text.split())


WORD_LIST = "things.txt"
WORD_OR_MARK = re.compile(r"[^\W_]+(?:-[^\W_]+)*|['’]s\b|\S")
SINGULAR_DETERMINERS = {"a", "an", "another", "one", "each", "every", "this"}
DETERMINERS = SINGULAR_DETERMINERS | word_set("""
    the these those some several many few various multiple numerous other more both all his her its their 's ’s two
    three four five six seven eight nine ten
""")
PREPOSITIONS = word_set("""
    about above across against along alongside among around as at atop behind below beneath beside between by for from
    in including inside into like near of off on onto outside over past through toward towards under underneath with
    within
""")
FUNCTION_WORDS = (DETERMINERS | PREPOSITIONS) | word_set("""
    and or but to so if while when where which who whose that than because although though there here it he she they
    them i we you is are was were be been being has have had do does can could may might must will would should also
    appear appears seem seems possibly likely probably perhaps such next very just
""")
PLURAL_ENDINGS = (("ies", "y"), ("s", ""), ("es", ""), ("ves", "f"), ("ves", "fe"))
PLURAL_RULES = (
    (r"person$", "people"),
    (r"(?<!hu)man$", "men"),
    (r"child$", "children"),
    (r"\bmouse$", "mice"),
    (r"(?<=[^aeiou])y$", "ies"),
    (r"(?<=ni)fe$|(?<=[la])f$", "ves"),
    (r"(s|x|ch|sh)$", r"\1es"),
)
HOW_MANY = "How many"


class Noun(NamedTuple):
    """What the word list says of one form of a word."""

    kind: str  # "thing", "stuff" or "other".
    plural: bool
    doubtful: bool  # It is mostly a verb or an adjective.


class Mention(NamedTuple):
    name: str
    noun: Noun
    start: int
    end: int


class Questions(NamedTuple):
    """What the model can be asked about a thing."""

    presence: str
    number: str


def read_word_list(text: str) -> dict[str, str]:
    """Each noun's kind, as the list's own header describes."""
    return dict(line.split("\t") for line in text.splitlines() if line and not line.startswith("#"))


def look_up(word: str, kinds: Mapping[str, str]) -> Noun | None:
    if word in FUNCTION_WORDS:
        return None
    singulars = [word.removesuffix(old) + new for old, new in PLURAL_ENDINGS if word.endswith(old)]
    for form in [word] if word.endswith("ss") else [*singulars, word]:
        if kind := kinds.get(form):
            plural = "+" in kind or word.endswith("s") and (form != word or not word.endswith(("ss", "us", "is")))
            return Noun(kind.rstrip("?+"), plural, "?" in kind)
    return None


def is_content(word: str) -> bool:
    return word[:1].isalnum() and word not in FUNCTION_WORDS


def opener(words: Sequence[str], index: int) -> str:
    """The function word or mark before the phrase that holds a word."""
    return next((word for word in reversed(words[:index]) if not is_content(word)), "")


def acts_as_noun(words: Sequence[str], index: int, kinds: Mapping[str, str]) -> bool:
    """Tells "a white sink" from "the boats sink", and "the table legs" from "a man faces"."""
    word, before, after = words[index], words[index - 1] if index else "", "".join(words[index + 1 : index + 2])
    noun, previous = look_up(word, kinds), look_up(before, kinds)
    if not noun:
        return False
    has_subject = previous is not None and previous.kind != "other"
    if has_subject and noun.plural and (after in DETERMINERS or opener(words, index) in SINGULAR_DETERMINERS):
        return False
    compound = look_up(f"{before} {word}", kinds)
    if compound and (compound.kind != "other" or not noun.doubtful):
        return True
    if previous and not previous.doubtful:
        return not (word.endswith("ing") or noun.doubtful and (noun.plural or previous.plural))
    if not noun.doubtful:
        return True
    ends_phrase = not is_content(after) or after.endswith(("ing", "ed"))
    return ends_phrase and not word.endswith("ing") and opener(words, index) in DETERMINERS | PREPOSITIONS | {"*"}


def plural_of(name: str) -> str:
    return next((re.sub(old, new, name) for old, new in PLURAL_RULES if re.search(old, name)), f"{name}s")


def questions_about(mention: Mention) -> Questions:
    name, noun = mention.name, mention.noun
    if noun.plural:
        return Questions(f"Are there {name} in the image?", f"{HOW_MANY} {name} are there?")
    article = "" if noun.kind == "stuff" else "an " if re.match("[aeio]|u(?!ni|te)", name) else "a "
    return Questions(f"Is there {article}{name} in the image?", f"{HOW_MANY} {plural_of(name)} are there?")


def find_nouns(sentence: str, kinds: Mapping[str, str]) -> list[Mention]:
    """A run of nouns counts as its last one, or as the compound that ends it: a "tennis racket"."""
    tokens = list(WORD_OR_MARK.finditer(sentence))
    words = [token[0].lower() for token in tokens]
    is_noun = [acts_as_noun(words, index, kinds) for index in range(len(words))] + [False]
    mentions = []
    for index, word in enumerate(words):
        if not is_noun[index] or is_noun[index + 1]:
            continue
        compound = look_up(f"{words[index - 1]} {word}", kinds) if index else None
        noun = compound or look_up(word, kinds)
        first = index - bool(compound)
        is_name = tokens[index][0].istitle() and first > 0 and words[first - 1].isalpha() and tokens[0][0] != "*"
        if noun and not is_name:
            name = " ".join(words[first : index + 1])
            mentions.append(Mention(name, noun, tokens[first].start(), tokens[index].end()))
    return mentions
