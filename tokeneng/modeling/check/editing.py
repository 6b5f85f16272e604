"""Putting an answer together again after some of its sentences were cut."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise

from .sentences import Line, claiming_sentences

PRONOUN = re.compile(
    r"(It|Its|They|Their|He|His|She|Her|Each|Both|One of|These|This(?! (is|image|picture|photo|scene)))\b"
)
LEAD_IN = re.compile(r":\**$")
LABEL = re.compile(r"[^:]{,60}:")


def lines_under(lines: Sequence[Line], index: int) -> range:
    """The lines that belong to a heading or a list item."""
    end = next((n for n in range(index + 1, len(lines)) if lines[n].depth <= lines[index].depth), len(lines))
    return range(index + 1, end)


def drop_dependants(text: str, lines: Sequence[Line], sentences: list[list[str]]) -> None:
    """A sentence that goes takes with it those that it is the label of, and those that refer to it by a pronoun."""
    droppable = {sentence.start for sentence in claiming_sentences(text, lines)}

    def drop(index: int, number: int) -> None:
        if lines[index].sentences[number].start in droppable:
            sentences[index][number] = ""

    follows_gap = False
    for index, line in enumerate(lines):
        own = sentences[index]
        if line.marker and not own[0] and (line.depth < 0 or LABEL.match(text[line.sentences[0]])):
            for other in (index, *(under for under in lines_under(lines, index) if lines[under].depth > 0)):
                for number in range(len(sentences[other])):
                    drop(other, number)
        follows_gap = follows_gap and line.gap.count("\n") < 2
        for number, sentence in enumerate(own):
            if follows_gap and PRONOUN.match(sentence):
                drop(index, number)
            follows_gap = not own[number]


def drop_empty_headings(lines: Sequence[Line], sentences: list[list[str]], finished: bool) -> None:
    """While an answer is being written, a heading also waits for the first sentence that stays under it."""
    for index, line in reversed(list(enumerate(lines))):
        if line.depth < 0 or LEAD_IN.search(sentences[index][-1]):
            under = lines_under(lines, index)
            waits = not finished and under.stop == len(lines)
            if (under or waits) and not any(any(sentences[other]) for other in under):
                sentences[index][-1] = ""


def join_lines(text: str, lines: Sequence[Line], sentences: Sequence[Sequence[str]]) -> str:
    """Paragraph breaks stay, and numbered lists close their gaps."""
    joined = ""
    breaks = 0
    dropped: Counter[int] = Counter()  # Items of the current numbered list, by depth.
    for line, own in zip(lines, sentences, strict=True):
        number = re.match(r"\d+", line.marker)
        if number and int(number[0]) <= 1:
            dropped[line.depth] = 0
        if not any(own):
            dropped[line.depth] += bool(number)
            breaks = max(breaks, line.gap.count("\n"))
            continue
        joined += "\n" * (breaks - line.gap.count("\n")) + line.gap if joined else lines[0].gap
        breaks = 0
        if number and dropped[line.depth]:
            joined += f"{int(number[0]) - dropped[line.depth]}{line.marker[number.end() :]}"
        else:
            joined += line.marker
        spaces = ["", *(text[one.stop : two.start] for one, two in pairwise(line.sentences))]
        joined += "".join(space + sentence for space, sentence in zip(spaces, own, strict=True) if sentence).lstrip()
    return joined


def apply_cuts(text: str, lines: Sequence[Line], cuts: Mapping[int, str], finished: bool) -> str:
    """`cuts` holds what is left of some sentences, by their offsets. More text never changes what is returned."""
    sentences = [[cuts.get(sentence.start, text[sentence]) for sentence in line.sentences] for line in lines]
    drop_dependants(text, lines, sentences)
    drop_empty_headings(lines, sentences, finished)
    return join_lines(text, lines, sentences)
