"""One request on its way through the model, whichever runtime writes its tokens."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from jinja2 import TemplateError

from ...modeling.chat import check_context, context_length, conversation_text, encode_text
from ...modeling.features.spelling import Spelling, is_mid_character
from ...modeling.photos import read_photo
from .protocol import ChatRequest, open_image

USUAL_TOKENS = 512
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class Piece(NamedTuple):
    text: str
    logprobs: list[dict[str, Any]]
    finish_reason: str | None = None


@dataclass(eq=False)
class Completion:
    """The model's thread writes it. The server's thread gets pieces or an error, and reads the rest after the last."""

    asked: ChatRequest
    images: list[bytes]
    spelling: Spelling
    emit: Callable[[Piece | Exception], None]
    is_over: bool = False  # It has finished, failed or been abandoned.
    prompt_tokens: int = 0
    limit: int = 0
    tokens: list[int] = field(default_factory=list)
    reason: str | None = None
    sent: str = ""
    logprobs: list[dict[str, Any]] = field(default_factory=list)  # Those not yet sent.
    findings: dict[str, Any] = field(default_factory=dict)

    def abandon(self) -> None:
        self.is_over = True
        self.images = []

    def fail(self, error: Exception) -> None:
        if not self.is_over:
            self.is_over = True
            self.emit(error)

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TemplateError) as error:
            self.fail(ValueError(str(error)))
        except Exception as error:
            logging.getLogger("tokeneng").exception("A request failed.")
            self.fail(error)

    def encode(self, processor: Any, decoder: Mapping[str, Any], tensors: str) -> dict[str, Any]:
        try:
            photos = [read_photo(open_image(content)) for content in self.images]
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"An image cannot be read ({error}). Send a whole photograph.") from None
        turns = [message.as_turn() for message in self.asked.messages]
        text = conversation_text(processor, turns, self.asked.continue_final_message)
        inputs = encode_text(processor, photos, text, tensors)
        self.prompt_tokens = inputs["input_ids"].shape[1]
        check_context(decoder, self.prompt_tokens)
        room = context_length(decoder) - self.prompt_tokens
        self.limit = self.asked.max_tokens or min(USUAL_TOKENS, room)
        if self.limit > room:
            raise ValueError(f"The model's context has room for {room} new tokens, not {self.limit}. Lower max_tokens.")
        return inputs

    def describe(self, token: int, logprob: float) -> dict[str, Any]:
        text = self.spelling.decode([token], special=True)
        whole = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, LOWEST_LOGPROB), "bytes": whole}

    def add(self, token: int, is_end: bool, rated: Sequence[tuple[int, float]]) -> None:
        """`rated` holds the token with its log-probability, and then the likeliest ones."""
        self.tokens.append(token)
        if self.asked.logprobs and not is_end:
            own, *likeliest = (self.describe(*pair) for pair in rated[: 1 + self.asked.top_logprobs])
            self.logprobs.append(own | {"top_logprobs": likeliest})
        if is_end or (self.asked.stop and self.find_stop(self.spelling.decode(self.tokens)) is not None):
            self.reason = "stop"
        elif len(self.tokens) >= self.limit:
            self.reason = "length"

    def find_stop(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.asked.stop if stop in text), default=None)

    def send(self, text: str, reason: str | None = None) -> None:
        """Send what is new in the text so far. An end that may grow into a stop string waits."""
        text = text[: self.find_stop(text)]
        if not reason:
            begun = (n for stop in self.asked.stop for n in range(1, len(stop)) if text.endswith(stop[:n]))
            text = text[: len(text) - max(begun, default=0)]
        text = text.rstrip() if self.asked.continue_final_message else text.strip()
        if not self.is_over and (reason or len(text) > len(self.sent)):
            self.is_over = bool(reason)
            self.emit(Piece(text[len(self.sent) :], self.logprobs, reason))
            self.sent = text
            self.logprobs = []

    def show(self, tokens: Sequence[int]) -> None:
        if self.asked.stream and tokens and not is_mid_character(self.spelling, tokens):
            self.send(self.spelling.decode(tokens))

    def finish(self, review: Any = None) -> None:
        written = self.spelling.decode(self.tokens)
        self.findings = {"things": [], "checked": False, "untrimmed": written[: self.find_stop(written)].strip()}
        if review and review.checked:
            self.findings |= {"things": [asdict(thing) for thing in review.things], "checked": True}
            written = written.replace(review.untrimmed, review.text, 1)
        self.send(written, self.reason or "stop")

    @property
    def usage(self) -> dict[str, int]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": len(self.tokens)}
        return counts | {"total_tokens": sum(counts.values())}
