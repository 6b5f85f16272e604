"""Between the tokens that `generate` writes and the text that the self-check reads."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ..features.spelling import Spelling
from ..generation import Turn
from .notes import Notes
from .review import Review, Reviewer, find_opening
from .sentences import finished_part


def token_list(tokens: Any) -> list[int]:
    return [] if tokens is None else torch.as_tensor(tokens).flatten().tolist()


@dataclass(eq=False)
class Watcher:
    """A logits processor that changes nothing, and takes notes."""

    turn: Turn
    notes: Notes
    full_stops: list[int]

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        figures = torch.stack([logits[:, self.full_stops].logsumexp(dim=-1), logits.amax(dim=-1)], dim=1)
        figures = figures - logits.logsumexp(dim=-1, keepdim=True)
        rows = self.turn.prompt_rows(len(input_ids))
        for row, answer, own in zip(rows, self.turn.answers(input_ids), figures.tolist(), strict=True):
            self.notes.add(row, answer, own)
        return logits


@dataclass
class Drafts:
    """The answers of one call, before and after the check."""

    turn: Turn
    spelling: Spelling
    notes: Notes
    factories: Sequence[Callable[[], Reviewer] | None]  # For each prompt.
    reviewers: dict[int, Reviewer] = field(default_factory=dict)  # For each returned sequence.

    def acts_on(self, row: int) -> bool:
        return self.factories[row] is not None and self.turn.has_image()[row]

    def is_description(self, row: int, answer: list[int]) -> bool:
        factory = self.factories[row]
        return factory is not None and factory().applies(find_opening(self.spelling.decode(answer).strip()))

    def padding(self) -> int:
        return [*token_list(self.turn.config.pad_token_id), *token_list(self.turn.config.eos_token_id), 0][0]

    def split(self, answer: list[int]) -> tuple[list[int], list[int]]:
        """An answer's words, and its end token if it has one."""
        ends: Collection[int] = token_list(self.turn.config.eos_token_id)
        length = next((index for index, token in enumerate(answer) if token in ends), len(answer))
        ending = answer[length : length + 1]
        while length and not ending and answer[length - 1] == self.turn.config.pad_token_id:
            length -= 1
        return answer[:length], ending

    def review(self, index: int, row: int, words: list[int], finished: bool = True) -> tuple[Review, str]:
        factory = self.factories[row]
        reviewer = self.reviewers.setdefault(index, factory()) if factory and self.acts_on(row) else None
        return self.notes.review(reviewer, row, words, finished)

    def rewrite(self, sequences: Tensor) -> tuple[Tensor, list[Review]]:
        """`sequences` itself if nothing is cut. An answer that is not cut keeps its very tokens."""
        answers = []
        reviews: list[Review] = []
        for row, answer in zip(self.turn.prompt_rows(len(sequences)), self.turn.answers(sequences), strict=True):
            words, ending = self.split(answer)
            review, text = self.review(len(reviews), row, words)
            answers.append((words if review.text == review.untrimmed else self.spelling.encode(text)) + ending)
            reviews.append(review)
        if all(review.text == review.untrimmed for review in reviews):
            return sequences, reviews
        width = max(map(len, answers))
        padded = sequences.new_tensor([answer + [self.padding()] * (width - len(answer)) for answer in answers])
        return torch.cat([sequences[:, : self.turn.prompt.shape[1]], padded], dim=1), reviews


class CheckedStream:
    """Stands before a streamer, and hands it each sentence once that is checked."""

    def __init__(self, streamer: Any, drafts: Drafts) -> None:
        self.streamer = streamer
        self.drafts = drafts
        self.answers: list[list[int]] = []
        self.read: dict[int, str] = {}  # For each sequence, the sentences that were checked,
        self.sent: dict[int, str] = {}  # and what the streamer got of them.

    def put(self, tokens: Tensor) -> None:
        if not self.answers:
            self.answers = [[] for _ in tokens]
            self.streamer.put(tokens)  # The prompt.
            return
        for answer, token in zip(self.answers, token_list(tokens), strict=True):
            answer.append(token)
        self.send(finished=False)

    def end(self) -> None:
        self.send(finished=True)
        self.streamer.end()

    def new_tokens(self, index: int, row: int, finished: bool) -> list[int]:
        drafts, answer = self.drafts, self.answers[index]
        if not drafts.acts_on(row):
            return [] if finished else answer[-1:]
        words, ending = drafts.split(answer)
        sentences = finished_part(drafts.spelling.decode(words))
        if not finished and sentences == self.read.get(index, ""):
            return []
        self.read[index] = sentences
        review, text = drafts.review(index, row, words, finished)
        piece = text[len(self.sent.get(index, "")) :] if review.text else ""
        self.sent[index] = self.sent.get(index, "") + piece
        return drafts.spelling.encode(piece) + (ending if finished else [])

    def send(self, finished: bool) -> None:
        """A streamer takes one token for each sequence at a time, so those with nothing new get padding."""
        rows = self.drafts.turn.prompt_rows(len(self.answers))
        pieces = [self.new_tokens(index, row, finished) for index, row in enumerate(rows)]
        for step in zip_longest(*pieces, fillvalue=self.drafts.padding()):
            self.streamer.put(torch.tensor(step))
