"""From images and a prompt to text."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..chat import check_context, check_decoding, encode_chat
from ..features.guard import stop_reason
from ..features.spelling import Spelling, is_mid_character
from ..photos import open_photo
from .graphs import Arrays, Graphs, run_graph
from .rules import Rules
from .sampling import choose_token

CACHE_ROOM = 128  # The cache grows by this many slots at a time, because the method's attention reads unused ones too.


@dataclass
class Draft:
    """An answer as far as it is written."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    reason: str | None = None  # Why it ended: "end", "loop_guard" or "max_new_tokens".
    pictures: list[Arrays] = field(default_factory=list)
    decoder: Any = None
    logits: Any = None  # Those that gave the newest token, before guidance and rules.
    checker: Any = None  # Where the self-check acts.


class BaseRunner(Graphs):
    @functools.cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.processor.tokenizer)

    @property
    def end_tokens(self) -> list[int]:
        return Rules(self.generation, [], 0).listed("eos_token_id")

    def encode(self, images: Sequence[Any], prompt: str) -> Arrays:
        return encode_chat(self.processor, [open_photo(image) for image in images], prompt, "np")

    def scores(
        self,
        inputs: Mapping[str, Any],
        answer: Sequence[int],
        limit: int,
        rules: Rules | None = None,
        draft: Draft | None = None,
    ) -> Iterator[Any]:
        """The scores for up to `limit` tokens. The caller adds each chosen token to `answer` before the next step."""
        ids = inputs["input_ids"][0]
        check_context(self.facts["model"]["text_config"], len(ids))
        if (longest := self.facts["longest_sequence"]) and len(ids) + limit > longest:
            raise ValueError(
                f"The graphs take {longest} tokens at most, this model's window. Ask for fewer new tokens."
            )
        draft = draft or Draft(ids.tolist())
        draft.pictures = pictures = self.read_images(inputs)
        prompts = [(ids, pictures)]
        if pictures and self.facts["guided"]:
            prompts.append((ids[ids != self.config.image_token_id], []))
        pooled = sum(min(len(p["pool"]), self.facts["mitigation"]["select"]) for p in pictures if "pool" in p)
        room = min(limit, CACHE_ROOM)
        draft.decoder = decoder = self.open_decoder(len(prompts), len(ids) + room, pooled)
        gains = np.zeros((len(prompts), len(ids) + room), np.float32)
        opening = [self.prompt_feeds(*one, gains[row, None]) for row, one in enumerate(prompts)]
        starts = np.array([feeds["position_ids"].max() for feeds in opening])
        logits = np.concatenate([decoder(slice(row, row + 1), feeds) for row, feeds in enumerate(opening)])
        for step in range(limit):
            if step:
                if step % room == 0:
                    decoder.grow(room)
                    gains = np.pad(gains, [(0, 0), (0, room)])
                feeds = self.feeds([[answer[step - 1]]] * len(prompts), starts + step)
                logits = decoder(slice(0, len(prompts)), feeds | {"gains": gains, "generated": np.array(True)})
            draft.logits = logits[0]
            yield self.guide(logits, answer[:step], rules)

    def guide(self, logits: Any, answer: Sequence[int], rules: Rules | None) -> Any:
        """Where the rules forbid every token that guidance finds plausible, the rules win."""
        choices = run_graph(self.graphs["guidance"], {"logits": logits}).values() if len(logits) > 1 else [logits]
        for choice in choices:
            scores = rules.apply(choice[0], answer) if rules else choice[0]
            if scores.max() > -np.inf:
                break
        return scores

    def begin(self, prompt: list[int], check: bool | None) -> Draft:
        if check:
            raise ValueError("This export has no self-check. Export its base model with --method check.")
        return Draft(prompt)

    def may_stop(self, draft: Draft) -> bool:
        """Whether the loop guard may end an answer that loops."""
        return self.config.image_token_id in draft.prompt

    def write(
        self,
        inputs: Mapping[str, Any],
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_on_repeat: bool = True,
        check: bool | None = None,
        dictated: Sequence[int] = (),
    ) -> Iterator[Draft]:
        """The same draft after each new token. `dictated` tokens take the place of the model's own."""
        check_decoding(max_new_tokens, temperature, top_p)
        draft = self.begin(inputs["input_ids"][0].tolist(), check)
        answer = draft.tokens
        guarded = stop_on_repeat and self.facts["mitigation"].get("stop_on_repeat") and not dictated
        rules = Rules(self.generation, draft.prompt, max_new_tokens)
        generator = np.random.default_rng(seed)
        for scores in self.scores(inputs, answer, max_new_tokens, rules, draft):
            if draft.checker:
                draft.checker.watch(draft)
            answer.append(dictated[len(answer)] if dictated else choose_token(scores, temperature, top_p, generator))
            reason = stop_reason(answer, self.spelling.decode if guarded else None, self.end_tokens)
            if reason == "loop_guard" and not self.may_stop(draft):
                reason = None
            if not (reason or dictated) and rules.says_stop(answer, self.spelling):
                reason = "end"
            draft.reason = reason or ("max_new_tokens" if len(answer) == max_new_tokens else None)
            yield draft
            if draft.reason:
                return

    def tokens(self, images: Sequence[Any], prompt: str, **options: Any) -> Iterator[tuple[int, str | None]]:
        """Each token as the model wrote it. With the last comes why the answer ends."""
        for draft in self.write(self.encode(images, prompt), **options):
            yield draft.tokens[-1], draft.reason

    def settled_text(self, draft: Draft) -> str:
        """A beginning of the answer that later tokens will not change. It may be empty."""
        if not draft.reason and is_mid_character(self.spelling, draft.tokens):
            return ""
        return self.spelling.decode(draft.tokens)

    def stream(self, images: Sequence[Any], prompt: str, **options: Any) -> Iterator[str]:
        """The answer, piece by piece. `options` are those of `write`."""
        shown = 0
        for draft in self.write(self.encode(images, prompt), **options):
            if piece := self.settled_text(draft).strip()[shown:]:
                shown += len(piece)
                yield piece

    def generate(self, images: Sequence[Any], prompt: str, **options: Any) -> str:
        *_, draft = self.write(self.encode(images, prompt), **options)
        return self.settled_text(draft).strip()
