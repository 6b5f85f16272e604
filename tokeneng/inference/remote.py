"""Captions and the self-check through an OpenAI-compatible server, which needs only give log-probabilities."""

import base64
import io
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

from ..cards import catalog
from ..cards.presets import choose_settings
from ..modeling import check
from ..modeling.chat import check_longest_edge
from ..modeling.check.judging import (
    JUDGE_SETTINGS,
    NUMBER_HANDICAP,
    PAGE_QUESTION,
    YES_OR_NO,
    Judge,
    Replies,
    replies_to,
)
from ..modeling.check.review import Review, Reviewer, Thing, Trace
from ..modeling.check.scope import asks_for_description
from ..modeling.check.settings import CheckSettings
from ..modeling.check.things import WORD_LIST, read_word_list
from ..modeling.features.guard import find_repeat
from ..modeling.settings import Depth
from .captioners import Captioner
from .identity import FINGERPRINT, digest

IN_FLIGHT = 32
LONGEST_EDGE = 2048
LOSSLESS_PIXELS = 1024 * 1024  # A larger image is sent as JPEG, since it goes with each question.
ALTERNATIVES = 20
RETRIES = 5
NO_LOGPROBS = "The server gives no log-probabilities, which the self-check needs. Use one that does, such as vLLM."


def base_url(server: str) -> str:
    parts = urlsplit(server.strip() if "://" in server else f"http://{server.strip()}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
        raise ValueError("--server takes an address such as http://localhost:8000/v1. Put a key in OPENAI_API_KEY.")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/chat/completions') or '/v1'}"


def data_url(photo: Image.Image, longest_edge: int) -> str:
    photo.thumbnail((longest_edge, longest_edge))
    buffer = io.BytesIO()
    kind = "png" if photo.width * photo.height <= LOSSLESS_PIXELS else "jpeg"
    photo.save(buffer, kind, compress_level=1, quality=95)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def log_total(entry: Any, words: Sequence[str]) -> float | None:
    """The log-probability of some words at one token, if the server lists any of them."""
    found = [one.logprob for one in entry.top_logprobs if one.token.strip(" ") in words]
    return max(found) + math.log(sum(math.exp(one - max(found)) for one in found)) if found else None


def read_steps(text: str, entries: Sequence[Any]) -> Iterator[tuple[int, float, float]]:
    """For `Trace.of`. Servers differ in how they spell spaces and parts of a character, so tokens are searched for."""
    position = 0
    for entry in entries:
        piece = entry.token.strip() or entry.token
        if piece and (found := text.find(piece, position, position + len(piece) + 8)) >= 0:
            stop = log_total(entry, (".", ".\n", ".\n\n"))
            yield position, -math.inf if stop is None else stop, max(one.logprob for one in entry.top_logprobs)
            position = found + len(piece)


def reply_odds(reply: Any, replies: Replies) -> float | None:
    """At the first token that is no space. None where its likeliest words neither confirm nor deny."""
    entries = (entry for entry in reply.choices[0].logprobs.content if entry.token.strip())
    for entry in islice(entries, 1):
        yes, no = log_total(entry, replies.confirming), log_total(entry, replies.denying)
        least = min(one.logprob for one in entry.top_logprobs)  # The most that an unlisted word can have.
        if (yes, no) != (None, None):
            return (least if yes is None else yes) - (least if no is None else no)
    return None


class Server:
    """A fault of one request is a ValueError. Any other is a ConnectionError, which ends the job and leaves no row."""

    def __init__(self, url: str, model: str) -> None:
        try:
            import openai
        except ImportError:
            raise ImportError("--server needs the OpenAI client. Run: pip install openai") from None
        self.url = base_url(url)
        self.model = model
        self.can_say_yes = False  # If it did so once, a later failure is that photograph's.
        self.key = (os.environ.get("TOKENENG_API_KEY") or os.environ.get("OPENAI_API_KEY") or "").strip()
        self.client = openai.OpenAI(base_url=self.url, api_key=self.key or "none", max_retries=RETRIES)
        self.ended: Future[Any] = Future()

    def close(self) -> None:
        self.ended.set_exception(ConnectionError("The job has ended."))
        self.client.close()

    def send(self, request: Callable[[], Any]) -> Any:
        """In a thread that can be left behind, since closing the client does not wake a read from a stalled server."""
        reply: Future[Any] = Future()

        def fetch() -> None:
            try:
                reply.set_result(request())
            except Exception as error:
                reply.set_exception(error)

        if not self.ended.done():
            threading.Thread(target=fetch, daemon=True).start()
        return wait([reply, self.ended], return_when=FIRST_COMPLETED).done.pop().result()

    def complete(self, image: str, text: str, tokens: int) -> Any:
        """The image comes first, so that a prefix cache serves all the questions about it."""
        import openai

        content: Any = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": text}]
        request = partial(
            self.client.chat.completions.create,
            model=self.model,
            messages=[{"role": "user", "content": content}],
            max_tokens=tokens,
            temperature=0,
            logprobs=True,
            top_logprobs=ALTERNATIVES,
        )
        try:
            reply = self.send(request)
        except openai.APIStatusError as error:
            said = str(error.body.get("message", error.body) if isinstance(error.body, dict) else error.body)
            said = (said.replace(self.key, "***") if self.key else said)[:300]
            if error.status_code in (400, 413, 422):
                raise ValueError(f"The server refused the request: {said}") from None
            remedy = "Set OPENAI_API_KEY." if error.status_code in (401, 403) else "Check --server and --model."
            raise ConnectionError(f"The server answered {error.status_code}: {said} {remedy}") from None
        except openai.APIError, ValueError:
            raise ConnectionError(f"{self.url} does not answer. Start the server; a rerun resumes.") from None
        if not getattr(reply, "choices", None):
            raise ConnectionError(f"{self.url} gives no chat completions. Check --server.")
        choice = reply.choices[0]
        entries = getattr(choice.logprobs, "content", None)
        if entries is None or (choice.message.content and not entries) or not all(e.top_logprobs for e in entries):
            raise ConnectionError(NO_LOGPROBS)
        return reply


@dataclass
class ServerWitness:
    """A server shows its model the whole image, so there is one glimpse."""

    server: Server
    image: str

    def are_tiles(self) -> list[bool]:
        return [False]

    def odds(self, question: str) -> float:
        replies = replies_to(question)
        tokens = 1 if replies == YES_OR_NO else 2  # A space before a digit is often a token of its own.
        odds = reply_odds(self.server.complete(self.image, question + replies.instruction, tokens), replies)
        if odds is None and replies != YES_OR_NO:
            return NUMBER_HANDICAP  # A count in words tells neither way.
        if odds is None:
            fault = ValueError if self.server.can_say_yes else ConnectionError
            raise fault(f'The model begins with neither yes nor no when asked "{question}" Turn off any reasoning.')
        return odds

    def ask(self, glimpse: int | None, questions: Sequence[str]) -> list[float]:
        return [self.odds(question) for question in questions]


@dataclass
class ServerCaptioner(Captioner):
    """Each thread takes one photograph through all its requests, which bounds those in flight."""

    server: Server
    prompt: str
    tokens: int | None  # None where the captions are given.
    threshold: float | None
    longest_edge: int | None
    batch_size: int

    def __post_init__(self) -> None:
        self.threads = self.batch_size
        self.edge = LONGEST_EDGE if self.longest_edge is None else self.longest_edge
        check_longest_edge(self.edge, is_sized=True)
        self.kinds = read_word_list(Path(check.__file__).with_name(WORD_LIST).read_text(encoding="utf-8"))
        name = self.server.model.lower()
        known = [one for alias, one in catalog.known_models().items() if name.startswith((alias, one["repo"].lower()))]
        self.given = {} if self.threshold is None else {"threshold": self.threshold}
        self.settings: Any = choose_settings(catalog.CHECK, known[0] if known else {}, Depth(1, 1), None, self.given)

    def identity(self, state: Path) -> dict[str, Any]:
        """One request tries the server. `serve` says what it runs; of another, only the address is known."""
        blank = data_url(Image.new("RGB", (64, 64), "white"), self.edge)
        reply = self.server.complete(blank, PAGE_QUESTION + YES_OR_NO.instruction, self.tokens or 1)
        self.server.can_say_yes = reply_odds(reply, YES_OR_NO) is not None
        if served := getattr(reply, "thresholds", None):
            self.settings = CheckSettings(**served | self.given)
        mark = reply.system_fingerprint or ""
        return {
            "weights": digest(mark if mark.startswith(FINGERPRINT) else (self.server.url, self.server.model)),
            "settings": [self.settings.threshold, self.threshold is None],
            "--longest-edge": self.edge,
        }

    def stop(self) -> None:
        self.server.close()

    def review(self, image: str, text: str, trace: Trace) -> Review:
        settings = {name: getattr(self.settings, name) for name in JUDGE_SETTINGS}
        judge = Judge(ServerWitness(self.server, image), **settings)
        return Reviewer(self.kinds, judge).review(text, trace)

    def prepare(self, photo: Image.Image, caption: str | None) -> Review:
        image = data_url(photo, self.edge)
        if caption is not None:
            return self.review(image, caption, Trace(()))
        reply = self.server.complete(image, self.prompt, self.tokens or 1)
        text = (reply.choices[0].message.content or "").strip()
        if getattr(reply, "checked", False) and self.threshold is None:  # By `serve`, with its export's own settings.
            return Review(text, reply.untrimmed, True, [Thing(**thing) for thing in reply.things])
        text = getattr(reply, "untrimmed", text)
        if not asks_for_description(self.prompt, self.kinds):
            return Review(text, text)
        text = text[: find_repeat(text)]
        return self.review(image, text, Trace.of(read_steps(text, reply.choices[0].logprobs.content)))
