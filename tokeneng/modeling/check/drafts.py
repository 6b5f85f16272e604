"""Between the tokens that `generate` writes and the text that the self-check reads."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ..generation import Turn
from ..spelling import Spelling
from .review import Review, Reviewer
from .sentences import finished_part

LIKELY_STOP = math.log(0.01)


def token_list(tokens: Any) -> list[int]:
    return [] if tokens is None else torch.as_tensor(tokens).flatten().tolist()


@dataclass(eq=False)
class StopWatcher:
    """A logits processor that changes nothing, and notes the answers that a full stop could have followed."""

    turn: Turn
    full_stops: list[int]
    seen: set[int] = field(default_factory=set)

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        likely = logits[:, self.full_stops].logsumexp(dim=-1) - logits.logsumexp(dim=-1) >= LIKELY_STOP
        rows = self.turn.prompt_rows(len(input_ids))
        for index in likely.nonzero()[:, 0].tolist():
            self.seen.add(hash((rows[index], *self.turn.answers(input_ids[index, None])[0])))
        return logits

    def lengths(self, row: int, answer: Sequence[int]) -> list[int]:
        return [length for length in range(len(answer)) if hash((row, *answer[:length])) in self.seen]


@dataclass
class Drafts:
    """The answers of one call, before and after the check."""

    turn: Turn
    spelling: Spelling
    watcher: StopWatcher
    reviewers: Sequence[Reviewer | None]  # For each prompt.

    def acts_on(self, row: int) -> bool:
        return self.reviewers[row] is not None and self.turn.has_image()[row]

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

    def review(self, row: int, words: list[int], finished: bool = True) -> tuple[Review, str]:
        """The review, and the checked text with the space before it."""
        text = self.spelling.decode(words)
        space = text.removesuffix(text.lstrip())
        text = text.strip() if finished else finished_part(text.strip())
        review = Review(text, text)
        if (reviewer := self.reviewers[row]) and self.acts_on(row):
            stops = {len(self.spelling.decode(words[:n])) - len(space) for n in self.watcher.lengths(row, words)}
            review = reviewer.review(text, stops, finished)
        return review, space + review.text

    def rewrite(self, sequences: Tensor) -> tuple[Tensor, list[Review]]:
        """`sequences` itself if nothing is cut. An answer that is not cut keeps its very tokens."""
        answers, reviews = [], []
        for row, answer in zip(self.turn.prompt_rows(len(sequences)), self.turn.answers(sequences), strict=True):
            words, ending = self.split(answer)
            review, text = self.review(row, words)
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
        review, text = drafts.review(row, words, finished)
        piece = text[len(self.sent.get(index, "")) :] if review.text else ""
        self.sent[index] = self.sent.get(index, "") + piece
        return drafts.spelling.encode(piece) + ending * finished

    def send(self, finished: bool) -> None:
        """A streamer takes one token for each sequence at a time, so those with nothing new get padding."""
        rows = self.drafts.turn.prompt_rows(len(self.answers))
        pieces = [self.new_tokens(index, row, finished) for index, row in enumerate(rows)]
        for step in zip_longest(*pieces, fillvalue=self.drafts.padding()):
            self.streamer.put(torch.tensor(step))
