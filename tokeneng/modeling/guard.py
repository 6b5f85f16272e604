"""The loop guard, which ends an answer at its first repeated sentence."""

import base64
import functools
import json
import re
import zlib
from collections.abc import Sequence


def find_repeat(text: str) -> int | None:
    """Where the first sentence that repeats an earlier one ends. Lists, tables and code are not read."""
    seen: set[tuple[str, ...]] = set()
    words: list[str] = []
    fence = ""
    for line in re.compile(r".+").finditer(text, len(text) - len(text.lstrip(" "))):
        marker = re.match(r"\s*(`{3,}|~{3,})", line[0])
        if marker and marker[1].startswith(fence):
            fence = "" if fence else marker[1]
        if fence or not line[0][0].isalpha():
            continue
        for word in re.compile(r"\S+").finditer(text, *line.span()):
            words.append(word[0])
            # A full stop counts at once, which spares a dangling word, unless a decimal may still follow it.
            undecided = word.end() == len(text) and word[0][-2:-1].isdigit()
            if word[0][-1] in ".!?" and len(words) >= 4 and not undecided:
                if tuple(words) in seen:
                    return word.end()
                seen.add(tuple(words))
                words = []
    return None


@functools.lru_cache(maxsize=4)
def unpack_vocabulary(packed: str) -> dict[int, str]:
    """Each token's text, which config.json stores as compressed JSON because `generate` has no tokenizer."""
    return dict(enumerate(json.loads(zlib.decompress(base64.b64decode(packed)))))


def is_looping(answer: Sequence[int], vocabulary: dict[int, str]) -> bool:
    """Whether an answer's newest token completes a repeated sentence."""
    if not any(mark in vocabulary.get(token, "") for token in answer[-2:] for mark in ".!?"):
        return False
    return find_repeat("".join(vocabulary.get(token, "") for token in answer)) is not None


def stop_reason(answer: Sequence[int], vocabulary: dict[int, str], end_tokens: Sequence[int]) -> str | None:
    """Why an answer's newest token ends it, if it does. An empty `vocabulary` turns the guard off."""
    return "loop_guard" if is_looping(answer, vocabulary) else "end" if answer[-1] in end_tokens else None
