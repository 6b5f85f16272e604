"""What the self-check needs of a chat template: where the user's request stands, and how to put a question."""

import os
import re
from typing import NamedTuple

from ..features.spelling import Spelling, space_after
from .judging import SOME_OR_NONE, YES_OR_NO, Replies, replies_to

SLOT = "\ue000"  # Stands for the user's text.


class ReplyTokens(NamedTuple):
    opening: list[int]  # What all replies begin with, such as a space.
    confirming: list[int]
    denying: list[int]


class ChatFormat:
    def __init__(self, spelling: Spelling, image_token: int, image_marks: tuple[str, str], mark: str | None) -> None:
        self.spelling = spelling
        self.image_token = image_token
        tokenizer = spelling.tokenizer
        marks = [*tokenizer.get_added_vocab(), *re.findall(r"<.+?>", "".join(image_marks))]
        self.specials = re.compile("|".join([*map(re.escape, marks), r"<row_\d+_col_\d+>", "</?think>"]))

        opening, self.closing = self.render([]).split(SLOT)
        self.user_mark = last_word(opening.removeprefix(tokenizer.bos_token or ""))
        self.usual_preamble = self.plain(opening.rpartition(self.user_mark)[0]) if self.user_mark else ""
        self.answer_mark = last_word(self.closing.partition("<think>")[0])
        placeholder = tokenizer.convert_ids_to_tokens(image_token)
        before, comes_first, gap = self.render([{"type": "image"}]).partition(SLOT)[0].rpartition(mark or placeholder)
        self.image_ending = placeholder + image_marks[1] + (gap if comes_first else "\n")
        text = (before if comes_first else opening) + image_marks[0] + placeholder
        tokens = tokenizer.encode(text, add_special_tokens=not text.startswith(tokenizer.bos_token or SLOT))
        self.before_image = tokens[: tokens.index(image_token)]

        self.replies = {kind: self.encode_replies(kind) for kind in (YES_OR_NO, SOME_OR_NONE)}
        self.full_stops = sorted({spelling.encode(stop)[0] for stop in (".", ".\n", ".\n\n")})

    def encode_replies(self, replies: Replies) -> ReplyTokens:
        words = (*replies.confirming, *replies.denying)
        tokens = [self.spelling.encode(space_after(self.closing) + word) for word in words]
        opening = list(os.path.commonprefix([own[:-1] for own in tokens]))
        firsts = [own[len(opening)] for own in tokens]
        count = len(replies.confirming)
        return ReplyTokens(opening, sorted(set(firsts[:count])), sorted(set(firsts[count:])))

    def render(self, images: list[dict[str, str]]) -> str:
        turn = {"role": "user", "content": [*images, {"type": "text", "text": SLOT}]}
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return self.spelling.tokenizer.apply_chat_template([turn], **options)

    def plain(self, text: str) -> str:
        return " ".join(self.specials.sub(" ", text).split())

    def last_request(self, prompt: list[int]) -> tuple[str, str]:
        """The newest instruction, and any beginning that the prompt gives the answer.

        A turn that holds only images follows an earlier turn's instruction, or the system prompt's.
        """
        text = self.spelling.decode([token for token in prompt if token != self.image_token], special=True)
        parts = text.split(self.user_mark) if self.user_mark else [text]
        turns = [part.partition(self.answer_mark or SLOT) for part in parts]
        requests = [self.plain(request) for request, _, _ in turns]
        requests[0] = requests[0].removeprefix(self.usual_preamble)
        return next(filter(None, reversed(requests)), ""), self.plain(turns[-1][2])

    def question_tokens(self, question: str) -> list[int]:
        """What follows an image's last visual token, up to the token that confirms or denies."""
        text = self.image_ending + question + replies_to(question).instruction + self.closing
        return self.spelling.encode_alone(text, special=True)[1:] + self.reply_tokens(question).opening

    def reply_tokens(self, question: str) -> ReplyTokens:
        return self.replies[replies_to(question)]


def last_word(text: str) -> str:
    return "".join(text.split()[-1:])
