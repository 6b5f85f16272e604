"""The loop guard, which ends an answer that has begun to repeat itself."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

Decode = Callable[[Sequence[int]], str]
FULL_STOPS = ".!?।॥۔؟։።။។。｡！？"
PROMPTING = re.compile(r"[?？؟:：]")  # What follows a question or a label may well have been said before.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff｡！？"  # Scripts with no spaces.
WORD_OR_LETTER = re.compile(rf"(?P<letter>[{UNSPACED}])|[^\s{UNSPACED}]+")
SHORTEST_SENTENCE = 4  # In words. A shorter one joins the next.
PROSE = re.compile(r"""(\*\*|[¿¡"“«「]|\d+ )?[^\W\d_]""")
ABBREVIATION = re.compile(r"(\w\.){2,}|(Mrs?|Ms|Dr|St|Mt|Prof|approx|vs)\.")
STUTTER = re.compile(r"(.{2,120}?)\1{3,}")
SHORTEST_STUTTER = 80  # In characters.


class Passage(NamedTuple):
    words: tuple[str, ...]
    end: int
    kind: str  # "sentence", "stutter", or "break" for a list's, a table's or a verse's structure.


def stutters(line: str) -> bool:
    """Whether a line ends in one phrase said over and over."""
    match = STUTTER.match(line[::-1])
    is_record = line.isascii() and " " not in line[-SHORTEST_STUTTER:]  # Such as a row of CSV.
    return bool(match and len(match[0]) >= SHORTEST_STUTTER and any(map(str.isalpha, match[1])) and not is_record)


def read_passages(text: str) -> Iterator[Passage]:
    """The sentences of prose. A line of a list, a table or code is one break, and so is each end of a verse."""
    words: list[str] = []
    length = 0.0
    fence = ""
    for line in re.compile(r".+").finditer(text, len(text) - len(text.lstrip(" "))):
        marker = re.match(r"\s*(`{3,}|~{3,})", line[0])
        if marker and marker[1].startswith(fence):
            fence = "" if fence else marker[1]
        if fence or not PROSE.match(line[0]):
            yield Passage((line[0],), line.end(), "break")
            continue
        for word in WORD_OR_LETTER.finditer(text, *line.span()):
            words.append(word[0])
            length += 0.5 if word["letter"] else 1
            # A full stop counts at once, which spares a dangling word, unless a decimal may still follow it.
            undecided = word.end() == len(text) and word[0][-2:-1].isdigit()
            has_stop = word[0].rstrip('"”»')[-1:] in set(FULL_STOPS) and not ABBREVIATION.fullmatch(word[0])
            if has_stop and length >= SHORTEST_SENTENCE and not undecided:
                yield Passage(tuple(words), word.end(), "sentence")
                words.clear()
                length = 0
        if stutters(line[0]):
            yield Passage((), line.end(), "stutter")
        if words or not text.startswith("\n\n", line.end()):
            yield Passage((), line.end(), "break")
        if length >= SHORTEST_SENTENCE and line.end() < len(text):  # A line of verse needs no full stop.
            yield Passage(tuple(words), line.end(), "sentence")
            words.clear()
            length = 0


def find_repeat(text: str) -> int | None:
    """Where a loop is first certain.

    Running prose loops at its first repeated sentence. Across a question, a label or a break, a sentence may be
    an answer or a refrain, and loops only at its third time, with nothing new since its second.
    """
    running: set[tuple[str, ...]] = set()
    places: dict[tuple[str, ...], list[int]] = {(): []}
    newest = 0  # Where the last new passage ends.
    for words, end, kind in read_passages(text):
        if words not in places:
            newest = end
        earlier = places.setdefault(words, [])
        is_cycle = kind == "sentence" and len(earlier) >= 2 and newest <= earlier[-1]
        if kind == "stutter" or is_cycle or words in running:
            return end
        earlier.append(end)
        running.add(words)
        if kind == "break" or PROMPTING.search("".join(words)):
            running.clear()
    return None


def is_looping(answer: Sequence[int], decode: Decode) -> bool:
    """Whether an answer's newest token completes a loop. The text is read only where it may."""
    newest = answer[-4:]
    may_end_sentence = set(decode(newest)) & {*FULL_STOPS, "\n", "\ufffd"}  # Some marks take several byte tokens.
    may_stutter = all(answer.count(token) >= 4 for token in newest)
    return bool(may_end_sentence or may_stutter) and find_repeat(decode(answer)) is not None


def stop_reason(answer: Sequence[int], decode: Decode | None, end_tokens: Sequence[int]) -> str | None:
    """Why an answer's newest token ends it, if it does. Without `decode` the guard is off."""
    if answer[-1] in end_tokens:
        return "end"
    return "loop_guard" if decode and is_looping(answer, decode) else None
