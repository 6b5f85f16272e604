"""Between text and tokens in the middle of a sequence, where a tokenizer must not add or drop a leading space."""

import threading
from collections.abc import Sequence
from typing import Any

ENCODING = threading.Lock()  # A tokenizer keeps `split_special_tokens` as state.


def space_after(prompt: str) -> str:
    """What an answer begins with."""
    return "" if prompt[-1:].isspace() else " "


def is_mid_character(spelling: "Spelling", tokens: Sequence[int]) -> bool:
    """Whether the next token may still change the end of a text, which a stream must then hold back."""
    piece = spelling.tokenizer.convert_ids_to_tokens(tokens[-1]) or ""
    return piece.startswith("<0x") or spelling.decode(tokens[-8:]).endswith("\ufffd")


class Spelling:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.anchor = self.encode_alone("a")
        self.anchor_length = len(tokenizer.decode(self.anchor, skip_special_tokens=True))

    def encode_alone(self, text: str, special: bool = False) -> list[int]:
        """Text that spells a special token stays text, unless `special` is set."""
        with ENCODING:
            return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=not special)

    def encode(self, text: str) -> list[int]:
        anchor = "\n" if text[:1].isalnum() else "a"
        return self.encode_alone(anchor + text)[len(self.encode_alone(anchor)) :]

    def opens_reasoning(self, prompt: Sequence[int]) -> bool:
        """Reasoning drafts the answer, so it names things in order to doubt them, and repeats itself."""
        return self.decode(prompt[-12:], special=True).rstrip().endswith("<think>")

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        options = {"skip_special_tokens": not special, "clean_up_tokenization_spaces": False}
        return self.tokenizer.decode([*self.anchor, *tokens], **options)[self.anchor_length :]
