"""The self-check on one answer's text. It reaches the model only through a function that answers questions."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from .cutting import cut_sentence
from .editing import apply_cuts
from .scope import CODE, is_english_prose
from .sentences import claims, split_lines
from .things import Mention, find_nouns, question_about

PAGE_QUESTION = "Is this image mostly text?"
PAGE_MARGIN = 2.0


@dataclass
class Thing:
    name: str
    confidence: float  # The odds as a probability.
    odds: float  # What `threshold` is compared with.
    denied: bool
    kept: bool  # Whether the checked text names it. A cut can take a thing that was not denied.
    spans: list[tuple[int, int]]  # Where the untrimmed text names it.


@dataclass
class Review:
    text: str
    untrimmed: str
    checked: bool = False
    things: list[Thing] = field(default_factory=list)


def probability(odds: float) -> float:
    return (1 + math.tanh(odds / 2)) / 2


@dataclass
class Reviewer:
    """Checks answers about one prompt's images, and asks no question twice."""

    kinds: Mapping[str, str]
    threshold: float
    ask: Callable[[list[str]], Sequence[float]]  # Each question's log p(yes) - log p(no).
    forced: bool = False  # The caller has decided that this is a description.
    continues: bool = False  # The answer begins within a sentence of the prompt, which cannot be cut.
    odds: dict[str, float] = field(default_factory=dict)

    def learn(self, questions: Sequence[str]) -> None:
        if new := [question for question in dict.fromkeys(questions) if question not in self.odds]:
            self.odds.update(zip(new, self.ask(new), strict=True))

    def nouns(self, sentence: str) -> list[Mention]:
        claimed = claims(sentence)
        return [] if CODE.search(claimed) else find_nouns(claimed, self.kinds)

    def named(self, text: str) -> set[str]:
        return {noun.name for line in split_lines(text) for span in line.sentences for noun in self.nouns(text[span])}

    def review(self, text: str, stops: Collection[int], finished: bool = True) -> Review:
        """`stops` are the offsets at which the model could have written a full stop.

        The review of an answer's first sentences, not `finished`, is how the whole answer's review begins.
        """
        lines = split_lines(text)
        spans = [span for line in lines for span in line.sentences]
        if not spans or not (self.forced or self.continues or is_english_prose(text[spans[0]])):
            return Review(text, text)
        nouns = [(span, self.nouns(text[span])) for span in spans[self.continues :]]
        mentions = [(span, noun) for span, own in nouns for noun in own if noun.noun.kind != "other"]
        self.learn([PAGE_QUESTION] * (not self.forced) + [question_about(mention) for _, mention in mentions])
        if not self.forced and self.odds[PAGE_QUESTION] > self.threshold + PAGE_MARGIN:
            return Review(text, text)

        things: dict[str, Thing] = {}
        for span, mention in mentions:
            if mention.name not in things:
                odds = self.odds[question_about(mention)]
                things[mention.name] = Thing(mention.name, probability(odds), odds, odds < self.threshold, True, [])
            things[mention.name].spans.append((span.start + mention.start, span.start + mention.end))

        cuts = {}
        for span, own in nouns:
            if denied := [noun for noun in own if noun.name in things and things[noun.name].denied]:
                own_stops = {stop - span.start for stop in stops if span.start < stop < span.stop}
                cuts[span.start] = cut_sentence(text[span], denied, {noun.end for noun in own}, own_stops)
        trimmed = apply_cuts(text, lines, cuts, finished)
        if finished and not trimmed:
            trimmed = text[: spans[0].stop]
        left = self.named(trimmed)
        for thing in things.values():
            thing.kept = thing.name in left
        return Review(trimmed, text, True, list(things.values()))
