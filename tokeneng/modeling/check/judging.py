"""How likely it is that a thing is in view, from what the model answers and from how it wrote."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from .things import HOW_MANY, Questions

TILE_HANDICAP = 1.0  # Of several tiles, one says yes by chance more often than the whole image does.
NUMBER_HANDICAP = 4.0  # "How many" takes for granted that there are some.
PAGE_QUESTION = "Is this image a document, a chart or a screenshot?"
JUDGE_SETTINGS = ("threshold", "page_threshold", "count_weight", "margin")
Part = TypeVar("Part")


class Replies(NamedTuple):
    """How a question is to be answered, and the words that confirm and that deny."""

    instruction: str
    confirming: tuple[str, ...]
    denying: tuple[str, ...]


YES_OR_NO = Replies(" Answer yes or no.", ("Yes", "yes"), ("No", "no"))
SOME_OR_NONE = Replies(" Answer with a number.", tuple("123456789"), ("0",))


def replies_to(question: str) -> Replies:
    return SOME_OR_NONE if question.startswith(HOW_MANY) else YES_OR_NO


def order_glimpses(images: Sequence[Sequence[Part]]) -> list[tuple[Part, bool]]:
    """Each image whole, and then the tiles that the model can see alone, with whether it is a tile."""
    return [(parts[0], False) for parts in images] + [(tile, True) for parts in images for tile in parts[1:]]


class Asking(Protocol):
    def are_tiles(self) -> Sequence[bool]:
        """For each glimpse of the images, whether it is only a tile. The first is not."""

    def ask(self, glimpse: int | None, questions: Sequence[str]) -> Sequence[float]:
        """Each question's log-odds of a confirming reply, after one glimpse, or for None after the prompt's images."""


@dataclass
class Judge:
    witness: Asking
    threshold: float
    page_threshold: float
    count_weight: float = 0.0
    margin: float = 0.0
    odds: dict[Questions, float] = field(default_factory=dict)  # None is asked about twice.

    def weigh(self, certainties: Mapping[Questions, float]) -> None:
        """Find each thing's odds: the best yes, the best count, and the certainty that the thing was named with.

        A thing goes on to the next glimpse only while its odds are below the threshold. Tiles are not counted in.
        """
        doubted = [thing for thing in certainties if thing not in self.odds]
        best: dict[str, float] = {}
        for glimpse, is_tile in enumerate(self.witness.are_tiles()):
            if not doubted:
                break
            questions = [thing.presence for thing in doubted]
            questions += [thing.number for thing in doubted if self.count_weight and not is_tile]
            for question, answer in zip(questions, self.witness.ask(glimpse, questions), strict=True):
                answer -= TILE_HANDICAP * is_tile
                best[question] = max(answer, best.get(question, answer))
            for thing in doubted:
                count = best.get(thing.number, 0) - NUMBER_HANDICAP
                self.odds[thing] = best[thing.presence] + self.count_weight * count + certainties[thing]
            doubted = [thing for thing in doubted if self.odds[thing] < self.threshold]

    @functools.cached_property
    def sees_a_page(self) -> bool:
        return self.witness.ask(None, [PAGE_QUESTION])[0] > self.page_threshold
