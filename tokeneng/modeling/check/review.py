"""The self-check on one answer's text. It reaches the model only through its judge's questions."""

import bisect
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .cutting import cut_sentence
from .editing import apply_cuts
from .judging import Judge
from .scope import CODE, describes_a_page, is_english_prose, may_be_english
from .sentences import claiming_sentences, claims, split_lines
from .things import Mention, Questions, find_nouns, questions_about

LIKELY_STOP = math.log(0.01)


@dataclass
class Thing:
    name: str
    confidence: float  # The odds as a probability.
    odds: float  # What `threshold` is compared with.
    denied: bool
    kept: bool  # Whether the checked text names it. A cut can take a confirmed thing, or spare a denied one.
    spans: list[tuple[int, int]]  # Where the untrimmed text names it.


@dataclass
class Review:
    text: str
    untrimmed: str
    checked: bool = False
    things: list[Thing] = field(default_factory=list)


def probability(odds: float) -> float:
    return (1 + math.tanh(odds / 2)) / 2


def find_opening(text: str) -> str:
    """An answer up to its first real sentence. It decides whether the check acts, so a stream need not wait."""
    sentences = (span for line in split_lines(text) if line.depth >= 0 for span in line.sentences)
    return next((text[: span.stop] for span in sentences if len(text[span].split()) >= 3), "")


class Trace(NamedTuple):
    """What the model's scores showed while it wrote a text, by offset."""

    stops: Collection[int]  # Where it could have written a full stop.
    starts: Sequence[int] = (0,)  # Where each token begins,
    certainties: Sequence[float] = (0.0,)  # and the log-probability of the model's best guess there.

    @classmethod
    def of(cls, steps: Iterable[tuple[int, float, float]]) -> "Trace":
        """From each token's offset, and the log-probabilities there of a full stop and of the best guess."""
        offsets, stops, certainties = zip(*list(steps) or [(0, -math.inf, 0.0)], strict=True)
        return cls({at for at, stop in zip(offsets, stops, strict=True) if stop >= LIKELY_STOP}, offsets, certainties)

    def certainty(self, offset: int) -> float:
        return self.certainties[max(0, bisect.bisect_right(self.starts, offset) - 1)]


@dataclass
class Reviewer:
    """Checks one answer."""

    kinds: Mapping[str, str]
    judge: Judge
    forced: bool = False  # The caller has decided that this is a description.
    continues: bool = False  # The answer begins within a sentence of the prompt, which cannot be cut.

    def nouns(self, sentence: str) -> list[Mention]:
        claimed = claims(sentence)
        return [] if CODE.search(claimed) else find_nouns(claimed, self.kinds)

    def named(self, text: str) -> set[str]:
        return {noun.name for span in claiming_sentences(text, split_lines(text)) for noun in self.nouns(text[span])}

    def applies(self, opening: str) -> bool:
        is_terse = may_be_english(opening) and any(one.noun.kind != "other" for one in self.nouns(opening))
        is_prose = self.continues or is_terse or is_english_prose(opening)
        return self.forced or (is_prose and not describes_a_page(opening) and not self.judge.sees_a_page)

    def weigh_things(self, nouns: Sequence[tuple[slice, list[Mention]]], trace: Trace) -> dict[str, Thing]:
        """A thing is judged once, as it is first named."""
        questions: dict[str, Questions] = {}
        places: dict[str, list[tuple[int, int]]] = {}
        for span, own in nouns:
            for mention in own:
                if mention.noun.kind != "other":
                    questions[mention.name] = questions_about(mention)
                    places.setdefault(mention.name, []).append((span.start + mention.start, span.start + mention.end))
        self.judge.weigh({questions[name]: trace.certainty(spans[0][0]) for name, spans in places.items()})
        things = {}
        for name, spans in places.items():
            odds = self.judge.odds[questions[name]]
            things[name] = Thing(name, probability(odds), odds, odds < self.judge.threshold, True, spans)
        return things

    def cut(
        self, sentence: str, nouns: list[Mention], stops: set[int], things: Mapping[str, Thing], unsaid: set[str]
    ) -> str:
        """`unsaid` are firmly confirmed things that the checked text lacks so far. Only a firm denial can take one."""

        def without_those_below(limit: float) -> str:
            denied = [noun for noun in nouns if noun.name in things and things[noun.name].odds < limit]
            return cut_sentence(sentence, denied, {noun.end for noun in nouns}, stops) if denied else sentence

        left = without_those_below(self.judge.threshold)
        lost = {noun.name for noun in nouns} - {noun.name for noun in self.nouns(left)}
        return without_those_below(self.judge.threshold - self.judge.margin) if lost & unsaid else left

    def review(self, text: str, trace: Trace, finished: bool = True) -> Review:
        """The review of an answer's first sentences, not `finished`, is how the whole answer's review begins."""
        opening = find_opening(text)
        if not (opening or finished):
            return Review("", text)
        if not text or not self.applies(opening or text):
            return Review(text, text)
        lines = split_lines(text)
        spans = [span for span in claiming_sentences(text, lines) if span.start > 0 or not self.continues]
        nouns = [(span, self.nouns(text[span])) for span in spans]
        things = self.weigh_things(nouns, trace)

        cuts = {}
        unsaid = {name for name, thing in things.items() if thing.odds >= self.judge.threshold + self.judge.margin}
        for span, own in nouns:
            stops = {stop - span.start for stop in trace.stops if span.start < stop < span.stop}
            cuts[span.start] = self.cut(text[span], own, stops, things, unsaid)
            unsaid -= {noun.name for noun in self.nouns(cuts[span.start])}
        trimmed = apply_cuts(text, lines, cuts, finished)
        if finished and not trimmed:
            trimmed = opening or text
        left = self.named(trimmed)
        for thing in things.values():
            thing.kept = thing.name in left
        return Review(trimmed, text, True, list(things.values()))
