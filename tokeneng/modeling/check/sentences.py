"""Splitting an answer into lines and sentences, and telling which of their words make a claim about the image."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

DEEPEST_HEADING = 6
LINE = re.compile(r"(?P<marker>(?:[-*+•]|\d{1,3}[.)]|#+)[ \t]+(?=\S))?(?P<words>\S(?:.*\S)?)")
SENTENCE = re.compile(
    r"""\S.*?(?:
        (?<!\b[A-Z])(?<!\be\.g)(?<!\bi\.e)(?<!\b[MD]r)(?<!\bMrs)(?<!\b[MS]t)(?<!\bapprox)(?<!\bft)(?<!\bvs)
        (?<![.!?])[.!?]+["”')*]*(?=\s)
        |$
    )""",
    re.VERBOSE,
)
# Code counts as quoted. A quotation that is still open runs to the end of the text, or after ' of the line.
QUOTATION = re.compile(r"""(?<!\d)"[^"]*"?|“[^”]*”?|`+[^`]*`*|\{[^}]*\}?|(?<![\w.,])['‘](?:[^'’\n]|['’](?=\w))*['’]?""")
NEGATION = r"\b(no|not|none|never|neither|nor|without|cannot|lack\w*|absen\w+|devoid|free of)\b|n['’]t\b"
LIKENESS = r"\b(shaped? (like|of)|resembl\w+|reminiscent of|similar to|as if)\b"
READING = (
    r"\b(reads?|says?|saying|states?|stating|spell\w+|written|text|words?|letter(s|ing)|(en)?titled?|headline|heading"
    r"|label(l?ed|s)|captioned|inscri\w+|lists|listing|mention\w*|advertis\w+)\b"
)
IDIOM = re.compile(r"\b(made (of|from) \w+( or \w+)?|(at|fac(es|ing)|from|into|of|to(wards?)?) the camera)\b")


class Line(NamedTuple):
    gap: str  # The space before it, with its indentation.
    marker: str  # Its bullet, number or heading sign, with the space after that.
    sentences: list[slice]

    @property
    def depth(self) -> int:
        """A line belongs to the last one before it of lower depth."""
        if self.marker.startswith("#"):
            return self.marker.count("#") - DEEPEST_HEADING - 1
        indentation = len(self.gap.rpartition("\n")[2]) if "\n" in self.gap else 0
        rank = 0 if not self.marker else 1 if self.marker[0].isdigit() else 2  # Bullets go under numbers.
        return 3 * indentation + rank


def without_quotations(text: str) -> str:
    """The same text and length, with underscores in place of what is quoted. A closing full stop stays."""

    def blank(quotation: re.Match[str]) -> str:
        ending = quotation[0][-2:] if re.fullmatch(r".+[.!?][\"”']", quotation[0], re.DOTALL) else ""
        return ending.rjust(len(quotation[0]), "_")

    return QUOTATION.sub(blank, text)


def split_lines(text: str) -> list[Line]:
    """Nothing inside a quotation ends a sentence or a line."""
    plain = without_quotations(text)
    lines = []
    end = 0
    for line in LINE.finditer(plain):
        sentences = [slice(*sentence.span()) for sentence in SENTENCE.finditer(plain, *line.span("words"))]
        lines.append(Line(text[end : line.start()], line["marker"] or "", sentences))
        end = line.end()
    return lines


def finished_part(text: str) -> str:
    """An answer that is still being written, without the sentence that may go on."""
    sentences = [sentence for line in split_lines(text) for sentence in line.sentences]
    return text[: sentences[-2].stop] if len(sentences) > 1 else ""


def reads_out(sentence: str) -> bool:
    """Whether a sentence gives words that stand in the image."""
    return bool(QUOTATION.search(sentence) or re.search(READING, sentence, re.IGNORECASE))


def claiming_sentences(text: str, lines: Sequence[Line]) -> Iterator[slice]:
    """All but those that read words out, and the paragraph after one that ends in a colon: "The sign says:"."""
    announced = copying = False
    for line in lines:
        copying = announced or (copying and line.gap.count("\n") < 2)
        if not copying:
            yield from (sentence for sentence in line.sentences if not reads_out(text[sentence]))
        last = text[line.sentences[-1]]
        announced = last.rstrip("*").endswith(":") and reads_out(last)


def claims(sentence: str) -> str:
    """The part of a sentence that says what is in view: up to a negation or a likeness."""
    plain = IDIOM.sub(lambda idiom: "_" * len(idiom[0]), sentence)
    ending = re.search(f"{NEGATION}|{LIKENESS}", plain, re.IGNORECASE)
    return plain[: ending.start()] if ending else plain
