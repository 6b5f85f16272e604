"""The checkpoint's generation_config.json, applied as `generate` applies it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..decoding import first_set

UNSUPPORTED_RULES = (
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "epsilon_cutoff",
    "eta_cutoff",
    "exponential_decay_length_penalty",
    "max_time",
    "min_p",
    "top_h",
    "typical_p",
    "watermarking_config",
)


def check_rules(generation: Mapping[str, Any]) -> None:
    if key := first_set(generation, UNSUPPORTED_RULES):
        raise ValueError(f"The ONNX runner cannot follow {key}. Remove it from generation_config.json, or use PyTorch.")


def ends_with(tokens: Sequence[int], ending: Sequence[int]) -> bool:
    return not ending or list(tokens[-len(ending) :]) == list(ending)


@dataclass
class Rules:
    """For one answer."""

    generation: Mapping[str, Any]
    prompt: list[int]
    limit: int  # Of new tokens.

    def listed(self, key: str) -> list[Any]:
        value = self.generation.get(key)
        return [] if value is None else value if isinstance(value, list) else [value]

    def forbidden(self, answer: Sequence[int]) -> list[int]:
        tokens = [*self.prompt, *answer]
        ends = self.listed("eos_token_id")
        phrases = [phrase for phrase in self.listed("bad_words_ids") if len(phrase) > 1 or phrase[0] not in ends]
        if size := self.generation.get("no_repeat_ngram_size"):
            phrases += [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
        found = [phrase[-1] for phrase in phrases if ends_with(tokens, phrase[:-1])]
        fewest = self.generation.get("min_new_tokens")
        if fewest is None:
            fewest = (self.generation.get("min_length") or 0) - len(self.prompt)
        return found + ends if len(answer) < fewest else found

    def apply(self, scores: Any, answer: Sequence[int]) -> Any:
        tokens = [*self.prompt, *answer]
        scores = scores.copy()
        for phrase, bias in self.listed("sequence_bias"):
            scores[phrase[-1]] += bias * ends_with(tokens, phrase[:-1])
        if (penalty := self.generation.get("repetition_penalty") or 1) != 1:
            said = scores[tokens]
            scores[tokens] = np.where(said < 0, said * penalty, said / penalty)
        scores[self.forbidden(answer)] = -np.inf
        if (forced := self.listed("forced_eos_token_id")) and len(answer) == self.limit - 1:
            scores[:] = -np.inf
            scores[forced] = 0
        suppressed = self.listed("suppress_tokens") + ([] if answer else self.listed("begin_suppress_tokens"))
        scores[[token for token in suppressed if token < len(scores)]] = -np.inf
        return scores

    def says_stop(self, answer: Sequence[int], spelling: Any) -> bool:
        """Whether the newest token completes a stop string, which may begin in the prompt."""
        if not (stops := self.listed("stop_strings")):
            return False
        recent = [*self.prompt, *answer][-4 * max(map(len, stops)) - 1 :]
        before, text = (spelling.decode(part, special=True) for part in (recent[:-1], recent))
        return any(stop in text[max(0, len(before.rstrip("\ufffd")) - len(stop) + 1) :] for stop in stops)
