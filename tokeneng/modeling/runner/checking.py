"""The self-check on the graphs. Only its way of asking differs from PyTorch's."""

import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..check.judging import JUDGE_SETTINGS, Judge, order_glimpses
from ..check.notes import Notes, reviewer_factory
from ..check.review import Review, Reviewer, find_opening
from ..check.sentences import finished_part
from ..check.template import ChatFormat
from ..check.things import WORD_LIST, read_word_list
from .graphs import Arrays
from .runner import BaseRunner, Draft
from .sampling import log_softmax

QUESTION_SLOTS = 32  # A longer question makes the cache grow.


class Glimpse:
    """A cache that ends with an image's last token. Each question is written after it, over the one before."""

    def __init__(self, runner: "CheckedRunner", ids: list[int], pictures: list[Arrays], source: Any = None) -> None:
        """`source` is a decoder whose first row begins with `ids` already."""
        self.runner = runner
        self.length = len(ids)
        self.start = runner.position_ids(np.array([ids]), pictures, 0).max() + 1
        self.room = QUESTION_SLOTS
        self.decoder = runner.open_decoder(1, self.length + self.room)
        self.asked: list[int] = []
        self.unread = None  # The image is read in one pass with the first question.
        if source:
            self.decoder.copy_from(source, self.length)
        else:
            self.unread = ids, pictures

    def logits_after(self, tokens: list[int]) -> Any:
        if len(tokens) > self.room:
            self.decoder.grow(len(tokens) - self.room)
            self.room = len(tokens)
        if self.unread:
            feeds = self.runner.feeds([self.unread[0] + tokens], 0, self.unread[1])
        else:
            kept = len(os.path.commonprefix([self.asked, tokens[:-1]]))
            self.decoder.rewind(self.length + kept)
            feeds = self.runner.feeds([tokens[kept:]], self.start + kept)
        self.unread = None
        self.asked = tokens
        return self.decoder(slice(0, 1), feeds | {"gains": np.zeros((1, self.length + self.room), np.float32)})[0]


class GraphWitness:
    def __init__(self, runner: "CheckedRunner", draft: Draft) -> None:
        self.runner = runner
        self.draft: Draft = weakref.proxy(draft)  # A cycle would keep its cache alive.
        self.places: dict[int | None, Glimpse] = {}

    def parts(self, picture: Arrays) -> list[Arrays]:
        """A tiled image's overview comes after its tiles."""
        size = self.runner.facts["tile_tokens"] or len(picture["embeds"])
        *tiles, overview = ({"embeds": part} for part in np.split(picture["embeds"], len(picture["embeds"]) // size))
        return [overview, *tiles] if tiles else [picture]

    @functools.cached_property
    def glimpses(self) -> list[tuple[Arrays, bool]]:
        return order_glimpses([self.parts(picture) for picture in self.draft.pictures])

    def are_tiles(self) -> list[bool]:
        return [is_tile for _, is_tile in self.glimpses]

    def place(self, glimpse: int | None) -> Glimpse:
        runner, draft = self.runner, self.draft
        token = runner.config.image_token_id
        pictures = draft.pictures if glimpse is None else [self.glimpses[glimpse][0]]
        count = sum(len(picture["embeds"]) for picture in pictures)
        if pictures[0] is not draft.pictures[0]:
            return Glimpse(runner, runner.chat.before_image + [token] * count, pictures)
        end = np.flatnonzero(np.array(draft.prompt) == token)[count - 1] + 1
        return Glimpse(runner, draft.prompt[:end], pictures, None if "quota" in pictures[0] else draft.decoder)

    def ask(self, glimpse: int | None, questions: Sequence[str]) -> list[float]:
        if glimpse is None and len(self.glimpses) == 1:
            glimpse = 0
        if glimpse not in self.places:
            self.places[glimpse] = self.place(glimpse)
        odds = []
        for question in questions:
            logits = self.places[glimpse].logits_after(self.runner.chat.question_tokens(question))
            _, confirming, denying = self.runner.chat.reply_tokens(question)
            odds.append(float(np.logaddexp.reduce(logits[confirming]) - np.logaddexp.reduce(logits[denying])))
        return odds


class Checker:
    """The self-check of one draft."""

    def __init__(self, chat: ChatFormat, reviewer: Reviewer) -> None:
        self.chat = chat
        self.reviewer = reviewer
        self.notes = Notes(chat.spelling)
        self.sentences = ""  # Those that a stream has had checked.

    def watch(self, draft: Draft) -> None:
        logprobs = log_softmax(draft.logits)
        figures = float(np.logaddexp.reduce(logprobs[self.chat.full_stops])), float(logprobs.max())
        self.notes.add(0, draft.tokens, figures)


class CheckedRunner(BaseRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        tokenizer = self.processor.tokenizer
        tokenizer.chat_template = self.processor.chat_template or tokenizer.chat_template
        marks = self.facts["image_marks"], self.facts["template_mark"]
        self.chat = ChatFormat(self.spelling, self.config.image_token_id, *marks)
        self.kinds = read_word_list((self.folder / WORD_LIST).read_text(encoding="utf-8-sig"))

    def begin(self, prompt: list[int], check: bool | None) -> Draft:
        draft = Draft(prompt)
        if check is not False and self.config.image_token_id in prompt:
            settings = {name: self.facts["mitigation"][name] for name in JUDGE_SETTINGS}
            judge = Judge(GraphWitness(self, draft), **settings)
            if factory := reviewer_factory(self.chat, self.kinds, prompt, lambda: judge, bool(check)):
                draft.checker = Checker(self.chat, factory())
        return draft

    def may_stop(self, draft: Draft) -> bool:
        """The self-check's own guard is for descriptions only."""
        if self.facts["guards_all"]:
            return super().may_stop(draft)
        opening = find_opening(self.spelling.decode(draft.tokens).strip())
        return bool(draft.checker) and draft.checker.reviewer.applies(opening)

    def split(self, draft: Draft) -> tuple[list[int], list[int]]:
        """An answer's words, and its end token if it has one."""
        count = len(draft.tokens) - (draft.tokens[-1] in self.end_tokens)
        return draft.tokens[:count], draft.tokens[count:]

    def reviewed(self, draft: Draft) -> tuple[Review, str]:
        checker = draft.checker
        notes, reviewer = (checker.notes, checker.reviewer) if checker else (Notes(self.spelling), None)
        return notes.review(reviewer, 0, self.split(draft)[0], finished=bool(draft.reason))

    def review(self, draft: Draft) -> Review:
        """Of a finished draft: its checked text, and each thing with its confidence."""
        return self.reviewed(draft)[0]

    def checked_tokens(self, draft: Draft) -> list[int]:
        review, text = self.reviewed(draft)
        return draft.tokens if review.text == review.untrimmed else self.spelling.encode(text) + self.split(draft)[1]

    def settled_text(self, draft: Draft) -> str:
        if not draft.checker:
            return super().settled_text(draft)
        sentences = finished_part(self.spelling.decode(draft.tokens))
        if not draft.reason and sentences == draft.checker.sentences:
            return ""
        draft.checker.sentences = sentences
        return self.reviewed(draft)[1]
