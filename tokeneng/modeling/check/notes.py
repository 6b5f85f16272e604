"""What the model's scores showed while it wrote, and the review of an answer's tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..features.spelling import Spelling
from .judging import Judge
from .review import Review, Reviewer, Trace
from .scope import asks_for_description, is_english_prose
from .sentences import finished_part, reads_out
from .template import ChatFormat


def reviewer_factory(
    chat: ChatFormat, kinds: Mapping[str, str], prompt: list[int], judge: Callable[[], Judge], forced: bool
) -> Callable[[], Reviewer] | None:
    """None for a prompt whose answers are to be left alone."""
    request, beginning = chat.last_request(prompt)
    is_plain = not beginning or (is_english_prose(beginning) and not reads_out(beginning))
    if forced or (is_plain and asks_for_description(request, kinds) and not chat.spelling.opens_reasoning(prompt)):
        return lambda: Reviewer(kinds, judge(), forced, continues=bool(beginning))
    return None


@dataclass(eq=False)
class Notes:
    """Two log-probabilities for each beginning of an answer to each prompt: a full stop's, and the highest."""

    spelling: Spelling
    seen: dict[int, Sequence[float]] = field(default_factory=dict)
    lengths: dict[int, int] = field(default_factory=dict)  # In characters.

    def add(self, row: int, answer: Sequence[int], figures: Sequence[float]) -> None:
        self.seen[hash((row, *answer))] = figures

    def steps(self, row: int, answer: Sequence[int], skipped: int) -> Iterator[tuple[int, float, float]]:
        """Offsets count from the answer's text without its first `skipped` characters."""
        for count in range(len(answer)):
            key = hash((row, *answer[:count]))
            if key not in self.lengths:
                self.lengths[key] = len(self.spelling.decode(answer[:count]))
            if key in self.seen:
                stop, certainty = self.seen[key]
                yield self.lengths[key] - skipped, stop, certainty

    def review(self, reviewer: Reviewer | None, row: int, words: list[int], finished: bool) -> tuple[Review, str]:
        """The review, and the checked text with the space before it."""
        text = self.spelling.decode(words)
        space = text.removesuffix(text.lstrip())
        text = text.strip() if finished else finished_part(text.strip())
        review = Review(text, text)
        if reviewer:
            review = reviewer.review(text, Trace.of(self.steps(row, words, len(space))), finished)
        return review, space + review.text
