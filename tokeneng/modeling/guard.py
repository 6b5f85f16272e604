"""The loop guard, which ends an answer at its first repeated sentence."""

import re
from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]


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


def is_looping(answer: Sequence[int], decode: Decode) -> bool:
    """Whether an answer's newest token completes a repeated sentence."""
    return bool(set(decode(answer[-2:])) & set(".!?")) and find_repeat(decode(answer)) is not None


def stop_reason(answer: Sequence[int], decode: Decode | None, end_tokens: Sequence[int]) -> str | None:
    """Why an answer's newest token ends it, if it does. Without `decode` the guard is off."""
    if answer[-1] in end_tokens:
        return "end"
    return "loop_guard" if decode and is_looping(answer, decode) else None
