"""How likely it is that a thing is in view, from what the model answers and from how it wrote."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

TILE_HANDICAP = 1.0  # Of several tiles, one says yes by chance more often than the whole image does.
PAGE_QUESTION = "Is this image a document, a chart or a screenshot?"
Part = TypeVar("Part")


def order_glimpses(images: Sequence[Sequence[Part]]) -> list[tuple[Part, bool]]:
    """Each image whole, and then the tiles that the model can see alone, with whether it is a tile."""
    return [(parts[0], False) for parts in images] + [(tile, True) for parts in images for tile in parts[1:]]


class Asking(Protocol):
    def are_tiles(self) -> Sequence[bool]:
        """For each glimpse of the images, whether it is only a tile. The first is not."""

    def ask(self, glimpse: int | None, questions: Sequence[str]) -> Sequence[float]:
        """Each question's log p(yes) - log p(no), after one glimpse, or for None after the prompt's images."""


@dataclass
class Judge:
    witness: Asking
    threshold: float
    page_threshold: float
    odds: dict[str, float] = field(default_factory=dict)  # By question. None is asked twice.

    def weigh(self, certainties: Mapping[str, float]) -> None:
        """Find each question's odds: the best that a glimpse gives, plus the certainty that its thing was named with.

        A question goes on to the next glimpse only while its odds are below the threshold.
        """
        doubted = [question for question in certainties if question not in self.odds]
        self.odds |= dict.fromkeys(doubted, -math.inf)
        for glimpse, is_tile in enumerate(self.witness.are_tiles()):
            if not doubted:
                break
            for question, answer in zip(doubted, self.witness.ask(glimpse, doubted), strict=True):
                odds = answer - TILE_HANDICAP * is_tile + certainties[question]
                self.odds[question] = max(self.odds[question], odds)
            doubted = [question for question in doubted if self.odds[question] < self.threshold]

    @functools.cached_property
    def sees_a_page(self) -> bool:
        return self.witness.ask(None, [PAGE_QUESTION])[0] > self.page_threshold
