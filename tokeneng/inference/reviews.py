"""Showing what the self-check found: in words for `run`, and as a picture for `inspect`."""

import colorsys
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby

from PIL import Image, ImageDraw, ImageFont, ImageOps

from ..modeling.check.review import Thing, probability
from .answering import Answer

WORD = re.compile(r"[\w'’-]+|[^\w\s]")
PHOTO, COLUMN, MARGIN, LINE = 560, 640, 24, 28  # In pixels.


def marked_words(answer: Answer) -> list[tuple[re.Match[str], bool]]:
    """The untrimmed text's words and marks, each with whether it was cut."""
    words = list(WORD.finditer(answer.untrimmed))
    matcher = SequenceMatcher(None, [word[0] for word in words], WORD.findall(answer.text), autojunk=False)
    kept = {block.a + index for block in matcher.get_matching_blocks() for index in range(block.size)}
    for change, start, end, _, _ in matcher.get_opcodes():
        if change == "delete" and start and words[start - 1][0] == words[end - 1][0] and words[end - 1][0].isalpha():
            kept ^= {start - 1, end - 1}  # "a [cup, a] fork" reads better as "[a cup,] a fork".
    return [(word, index not in kept) for index, word in enumerate(words)]


def stretches(answer: Answer) -> Iterator[tuple[int, int, bool]]:
    """Where each run of kept or cut words starts and ends in the untrimmed text, and whether it was cut."""
    for is_cut, group in groupby(marked_words(answer), key=lambda marked: marked[1]):
        words = [word for word, _ in group]
        yield words[0].start(), words[-1].end(), is_cut


def things_within(answer: Answer, start: int, end: int) -> list[Thing]:
    return [thing for thing in answer.things if any(start < last and first < end for first, last in thing.spans)]


def explain(answer: Answer) -> str:
    """Each cut passage, after the denied things in it."""
    denied = sum(thing.denied for thing in answer.things)
    lines = [f"Self-check: the model denied {denied} of {len(answer.things)} named things."]
    for start, end, is_cut in stretches(answer):
        passage = " ".join(answer.untrimmed[start:end].split()).strip(",. ")
        if is_cut and len(passage) > len("and"):
            causes = [f"{t.name} ({t.confidence:.0%} sure)" for t in things_within(answer, start, end) if t.denied]
            lines.append(f'  Cut for {", ".join(causes) or "a cut beside it"}: "{passage}"')
    return "\n".join(lines)


def colour(confidence: float, limit: float) -> tuple[int, ...]:
    """Red at 0, yellow at the confidence below which things are denied, and green at 1."""
    scale = confidence / limit if confidence < limit else 2 - (1 - confidence) / max(1 - limit, 1e-9)
    return tuple(round(255 * part) for part in colorsys.hls_to_rgb(scale / 6, 0.78, 0.85))


def draw_review(photo: Image.Image, answer: Answer, threshold: float) -> Image.Image:
    """The photograph beside its caption, with things coloured by confidence and cut words struck out."""
    font, limit = ImageFont.load_default(18), probability(threshold)
    photo = ImageOps.contain(photo, (PHOTO, PHOTO))
    left = photo.width + 2 * MARGIN
    placed = []
    x, y, end = float(left), MARGIN + LINE // 2, 0
    for word, is_cut in marked_words(answer):
        gap = answer.untrimmed[end : word.start()]
        x += font.getlength(" ") * bool(gap)
        if "\n" in gap or gap and x + font.getlength(word[0]) > left + COLUMN:
            x, y = left, y + LINE + LINE // 2 * (gap.count("\n") > 1)
        placed.append((word, is_cut, x, y))
        x, end = x + font.getlength(word[0]), word.end()

    legend = max(y + LINE, MARGIN + photo.height) + MARGIN
    sheet = Image.new("RGB", (left + COLUMN + MARGIN, legend + LINE), "white")
    sheet.paste(photo, (MARGIN, MARGIN))
    pen = ImageDraw.Draw(sheet)
    for word, is_cut, x, y in placed:
        right = x + font.getlength(word[0])
        for thing in things_within(answer, *word.span()):
            pen.rectangle((x - 2, y - 12, right + 2, y + 12), fill=colour(thing.confidence, limit))
        pen.text((x, y), word[0], "#666666" if is_cut else "black", font, "lm")
        if is_cut:
            pen.line((x - 2, y + 1, right + 2, y + 1), "#666666")
    for step in range(101):
        pen.rectangle((MARGIN + 2 * step, legend - 8, MARGIN + 2 * step + 1, legend + 8), colour(step / 100, limit))
    key = f"Confidence, from 0 to 100%. Below {limit:.0%} a thing is denied. What is struck out was cut."
    pen.text(
        (MARGIN + 214, legend), key if answer.checked else "The self-check left this answer alone.", "black", font, "lm"
    )
    return sheet
