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
PAIRING = "(?:both|either|neither|between|whether)"  # What follows needs its second half.
LIST = re.compile(
    r"\b(?P<lead>includ(?:ing|es?)|such as|like|with|of|by|(?:is|are|be)(?!(?: also)? \w+ing\b)|has|have"
    rf"|contain(?:s|ing)?|featur(?:es?|ing)|hold(?:s|ing)?|shows|wearing|possibly|likely)(?: also)? (?!{PAIRING} )"
    rf"(?P<items>{ITEM}(?:, {ITEM})*,? (?P<joiner>and|or) (?:(?:{'|'.join(HEDGES)}) )?{ITEM})"
    rf"(?=$|[.,;)]| (?:that|which|{'|'.join(sorted(PREPOSITIONS))})\b| \w+(?:ed|ing)\b)"
)
# A clause that is whole once its verb has an object: "The image shows a brown dog".
PRESENTATION = re.compile(
    r"((?!\b(although|as|because|if|that|when|where|which|while|who)\b).)*?"
    rf"\b(depicts|shows|features|contains|includes|[Tt]here (is|are)) {OPENING}+(?:{CONTENT},? ){{0,4}}{CONTENT}"
)
QUALIFIERS = re.compile(rf"(?: {CONTENT}(?<!ing))* ")  # No sentence ends within "a large metal bowl".
PLURAL_AFTER = re.compile(r",? (both|all|each|(which|that) (are|have|were))\b")
OPENING_PHRASE = re.compile(
    rf"(?i:although|if|when|while)\b[^,]*|(?i:to|next|{'|'.join(sorted(PREPOSITIONS))})\b((?!\b(is|are)\b)[^,])*"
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


def shorten_list(sentence: str, listing: Listing, kept: Sequence[slice]) -> str | None:
    """The list with only some of its items, unless the words around it would then be wrong."""
    items, first, last = [sentence[item] for item in kept], listing.items[0], listing.items[-1]
    if not kept or (first not in kept and not can_come_first(items[0], sentence[first], listing.lead)):
        return None
    needs_plural = listing.lead == "are" or (last in kept and PLURAL_AFTER.match(sentence, last.stop))
    if needs_plural and len(items) == 1 and not items[0].endswith("s"):
        return None
    return join_items(items, listing.joiner)


def can_end(text: str) -> bool:
    clause = text.rpartition(":")[2].strip("* ")
    words = re.findall(r"[\w'’-]+", clause)
    is_closed = text.count("(") == text.count(")") and text.count("**") % 2 == 0
    is_whole = len(words) >= FEWEST_WORDS and words[-1].lower() not in FUNCTION_WORDS
    return is_closed and is_whole and not OPENING_PHRASE.fullmatch(clause)


def splits_pair(before: str, after: str) -> bool:
    return bool(re.search(rf" {PAIRING} (?!.* (and|or|nor) )", before) and re.match(" (and|or|nor) ", after))


def endings(sentence: str, noun_ends: Collection[int], stops: Collection[int]) -> list[int]:
    """Where a sentence may end, the best first: at the model's stops, or else after the thing that it presents."""
    presented = [end for end in sorted(noun_ends) if PRESENTATION.fullmatch(sentence[:end])]
    places = [*sorted(stops, reverse=True), *(end for end in presented[:1] if not sentence.startswith(" of ", end))]
    places = [place for place in places if not re.match(r"[\w'’-]", sentence[place : place + 1])]
    return [place for place in places if not splits_pair(sentence[:place], sentence[place:])]


def cut_sentence(sentence: str, denied: Sequence[Mention], noun_ends: Collection[int], stops: Collection[int]) -> str:
    """A sentence without the `denied` mentions, or "" if none is left.

    An item of a list is deleted alone. Otherwise the sentence ends early. `stops` are the offsets at which the model
    could have written a full stop.
    """
    listings = list(find_listings(sentence, noun_ends))
    done = ""  # What stands for `sentence[:position]`.
    position = 0
    for mention in denied:
        if mention.start < position:
            continue
        listing = next((one for one in listings if one.items[0].start <= mention.start < one.items[-1].stop), None)
        if listing:
            last = listing.items[-1]
            kept = [item for item in listing.items if not any(item.start <= m.start < item.stop for m in denied)]
            if shortened := shorten_list(sentence, listing, kept):
                listed = done + sentence[position : listing.items[0].start] + shortened
                if last in kept:
                    done = listed
                    position = last.stop
                    continue
                if last.stop in stops and can_end(listed):  # What follows may be about the last item alone.
                    return f"{listed}."
        places = [place for place in endings(sentence, noun_ends, stops) if position <= place <= mention.start]
        places = [place for place in places if not QUALIFIERS.fullmatch(sentence, place, mention.start)]
        ending = next(filter(can_end, (done + sentence[position:place] for place in places)), "")
        return ending and ending.rstrip(" ,;") + "."
    return done + sentence[position:]
