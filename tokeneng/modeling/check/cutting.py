"""Taking denied things out of one sentence, so that what is left is still a sentence."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from .things import DETERMINERS, FUNCTION_WORDS, PREPOSITIONS, Mention

FEWEST_WORDS = 4
HEDGES = ("possibly", "perhaps", "even", "also")
CONTENT = rf"(?!(?:{'|'.join(sorted(FUNCTION_WORDS))})\b)[a-z][\w-]*"
OPENING = rf"(?:(?:{'|'.join(sorted(DETERMINERS))}) )"
ITEM = rf"{OPENING}*(?:{CONTENT}(?<![^s]s) ){{0,3}}{CONTENT}(?: of {CONTENT}(?: {CONTENT})?)??"
LIST = re.compile(
    r"\b(?P<lead>includ(?:ing|es?)|such as|like|with|of|by|is|are|be|has|have|contain(?:s|ing)?|featur(?:es?|ing)"
    r"|hold(?:s|ing)?|shows|wearing|possibly|likely)(?: also)? "
    rf"(?P<items>{ITEM}(?:, {ITEM})*,? (?P<joiner>and|or) (?:(?:{'|'.join(HEDGES)}) )?{ITEM})"
    rf"(?=$|[.,;)]| (?:that|which|{'|'.join(sorted(PREPOSITIONS))})\b| \w+(?:ed|ing)\b)"
)
# A clause that is whole once its verb has an object: "The image shows a brown dog".
PRESENTATION = re.compile(
    r"((?!\b(although|as|because|if|that|when|where|which|while|who)\b).)*?"
    rf"\b(depicts|shows|features|contains|includes|[Tt]here (is|are)) {OPENING}+(?:{CONTENT},? ){{0,4}}{CONTENT}"
)
SEPARATOR = re.compile(r"(,? (?:and|or) |, )")


class Listing(NamedTuple):
    """A plain list of nouns in a sentence: "with a cup, two forks and a knife"."""

    lead: str
    joiner: str
    items: list[slice]


def find_listings(sentence: str, noun_ends: Collection[int]) -> Iterator[Listing]:
    for match in LIST.finditer(sentence):
        items = []
        start = match.start("items")
        for part in SEPARATOR.split(match["items"]):
            items.append(slice(start, start + len(part)))
            start += len(part)
        if all(item.stop in noun_ends for item in items[::2]):
            yield Listing(match["lead"], match["joiner"], items[::2])


def can_come_first(item: str, old_first: str, lead: str) -> bool:
    """Whether an item agrees with the verb before its list, and leans on no earlier item for its article or sense."""
    has_article, had_article = (text.startswith(("a ", "an ")) for text in (item, old_first))
    if {*HEDGES, "other", "another", "similar", "more"} & set(item.split()):
        return False
    if lead in ("is", "are", "be"):
        return has_article == had_article
    return not had_article or item.split()[0] in DETERMINERS or item.endswith("s")


def join_items(items: Sequence[str], joiner: str) -> str:
    if len(items) < 3:
        return f" {joiner} ".join(items)
    return f"{', '.join(items[:-1])}, {joiner} {items[-1]}"


def can_end(text: str) -> bool:
    words = re.findall(r"[\w'’-]+", text.rpartition(":")[2])
    is_closed = text.count("(") == text.count(")") and text.count("**") % 2 == 0
    return len(words) >= FEWEST_WORDS and words[-1].lower() not in FUNCTION_WORDS and is_closed


def cut_sentence(sentence: str, denied: Sequence[Mention], noun_ends: Collection[int], stops: Collection[int]) -> str:
    """A sentence without the `denied` mentions, or "" if none is left.

    An item of a list is deleted alone. Otherwise the sentence ends at the last of the `stops` before the mention:
    the offsets at which the model could have written a full stop. Failing that, it ends after the thing that it
    presents.
    """
    listings = list(find_listings(sentence, noun_ends))
    done = ""  # What stands for `sentence[:position]`.
    position = 0
    for mention in denied:
        if mention.start < position:
            continue
        listing = next((one for one in listings if one.items[0].start <= mention.start < one.items[-1].stop), None)
        if listing:
            first, last = listing.items[0], listing.items[-1]
            kept = [item for item in listing.items if not any(item.start <= m.start < item.stop for m in denied)]
            if kept and (first in kept or can_come_first(sentence[kept[0]], sentence[first], listing.lead)):
                listed = sentence[position : first.start] + join_items([sentence[i] for i in kept], listing.joiner)
                if last in kept:
                    done += listed
                    position = last.stop
                    continue
                if last.stop in stops and can_end(done + listed):  # What follows may be about the last item alone.
                    return f"{done}{listed}."
        presented = [end for end in noun_ends if PRESENTATION.fullmatch(sentence[:end])]
        for stop in (*sorted(stops, reverse=True), *sorted(presented)[:1]):
            if not position <= stop <= mention.start or stop in presented and sentence.startswith(" of ", stop):
                continue
            if not re.match(r"[\w'’-]", sentence[stop]) and can_end(ending := done + sentence[position:stop]):
                return ending.rstrip(" ,;") + "."
        return ""
    return done + sentence[position:]
