"""Putting questions to the base model, about one glimpse of a prompt's images at a time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..cache import Request
from ..compat import CACHE
from ..generation import Turn
from ..tokens import Picture
from .judging import order_glimpses
from .probe import next_logits
from .template import ChatFormat

QUESTIONS_AT_ONCE = 32  # Bounds the size of a pass, however long the answer.


@dataclass(eq=False)
class Witness:
    model: Any
    chat: ChatFormat
    turn: Turn
    row: int  # Of the prompts.
    places: dict[int | None, tuple[Request, int, int]] = field(default_factory=dict)

    @property
    def cache_row(self) -> int:
        return self.turn.prompt_rows(len(self.turn.request.sequences["main"].images)).index(self.row)

    @functools.cached_property
    def glimpses(self) -> list[tuple[Picture, bool]]:
        return order_glimpses([self.model.glimpses(picture) for picture in self.pictures])

    def are_tiles(self) -> list[bool]:
        return [is_tile for _, is_tile in self.glimpses]

    @property
    def pictures(self) -> list[Picture]:
        request = self.turn.request
        images = request.sequences["main"].images[self.cache_row]
        return [request.pictures[number] for number in images[images >= 0].unique_consecutive()]

    def read(self, prompt: Tensor, pictures: list[Picture]) -> Request:
        with self.model.mitigation_disabled():
            return self.model(prompt[None], pictures=[pictures], use_cache=True, logits_to_keep=1)[CACHE].request

    @functools.cached_property
    def prompt_cache(self) -> tuple[Request, int]:
        """A request and row that hold the prompt. The answer's own serve, unless its method has pruned them."""
        request, prompt = self.turn.request, self.turn.prompt[self.row]
        if "pruned" not in request.sequences:
            return request, self.cache_row
        if len(prompt) < request.prompt_end:
            raise ValueError("The self-check reads the conversation again. Pass all its `input_ids`, not only the new.")
        real = request.sequences["main"].positions[self.cache_row, : len(prompt)] >= 0
        return self.read(prompt[real.to(prompt.device)], self.pictures), 0

    def place(self, glimpse: int | None) -> tuple[Request, int, int]:
        """The request, row and slot at which a glimpse ends."""
        picture = None if glimpse is None else self.glimpses[glimpse][0]
        if self.model.is_recurrent:  # Its cache has no state as of an image's end.
            picture = picture or self.pictures[-1]
        elif picture is None or picture is self.pictures[0]:
            request, row = self.prompt_cache
            slots = (request.sequences["main"].images[row] >= 0).nonzero()
            return request, row, int(slots[len(picture.embeds) - 1 if picture else -1])
        prompt = self.turn.prompt.new_tensor(self.chat.before_image + [self.chat.image_token] * len(picture.embeds))
        return self.read(prompt, [picture]), 0, len(prompt) - 1

    def ask(self, glimpse: int | None, questions: Sequence[str]) -> list[float]:
        if glimpse not in self.places:
            self.places[glimpse] = self.place(glimpse)
        tokens = [self.chat.question_tokens(question) for question in questions]
        chunks = [tokens[start : start + QUESTIONS_AT_ONCE] for start in range(0, len(tokens), QUESTIONS_AT_ONCE)]
        logits = torch.cat([next_logits(self.model, *self.places[glimpse], chunk) for chunk in chunks])
        odds = []
        for own, reply in zip(logits.cpu(), map(self.chat.reply_tokens, questions), strict=True):
            odds.append(float(own[reply.confirming].logsumexp(dim=0) - own[reply.denying].logsumexp(dim=0)))
        return odds
