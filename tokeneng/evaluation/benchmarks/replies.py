"""What a reply to a yes/no question plainly says."""

import re

from ...modeling.check.things import FUNCTION_WORDS

OPENING = re.compile(r"\W*((the |my |final )*answer( is)?\W+|assistant\W+)?")
UNSURE = re.compile(
    r"\b(no (idea|clue|way (to|of))|yes (or|and) no|maybe|perhaps|unsure|unclear|uncertain|unknown|unable|sorry"
    r"|(hard|difficult|impossible) to|(not|n't) (\w+ ){0,2}(know|sure|certain|clear|tell|say|determine|answer|possible"
    r"|enough|able|confirm|help)|cannot (\w+ ){0,2}(tell|say|determine|answer|confirm|help|sure|certain))\b"
)
NEGATION = re.compile(r"\b(no|not|none|never|neither|nor|cannot|without)\b|n't\b")
CLAUSE_BREAK = re.compile(r"[,;:.\n]|\b(?:but|although|though|however|only|just|and)\b")
SCENERY = {"any", "image", "picture", "photo", "scene", "answer", "question", "using", "single", "word", "phrase"}
SEEN = {"see", "seen", "visible", "present", "shown", "think", "really", "don", "doesn", "isn", "aren", "ca", "doe"}


def topic(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[a-z]+", text) if word not in FUNCTION_WORDS | SCENERY}


def plain_reading(answer: str, question: str) -> str | None:
    """Its first word if that is yes or no, or else whether the first clause on the question's topic is negated."""
    text = answer.lower().replace("’", "'").strip()
    text = text[len(OPENING.match(text)[0]) :]  # type: ignore[index]
    if match := re.match(r"(yes|no|yeah|nope)\b(?! (idea|clue|way|doubt|or|and)\b|[/-]\w)", text):
        return "yes" if match[1].startswith("y") else "no"
    first = re.split(r"[.\n]", text)[0]
    if UNSURE.search(first) or first.endswith("?"):
        return None
    asked = topic(question.lower().partition("?")[0])
    for clause in CLAUSE_BREAK.split(first):
        negation = NEGATION.search(clause)
        if asked and asked <= topic(clause):
            is_aside = (
                negation and asked <= topic(clause[: negation.start()]) and topic(clause[negation.end() :]) - SEEN
            )
            return "no" if negation and not is_aside else "yes"
    is_bare = not topic(NEGATION.sub(" ", first)) - SEEN - asked  # As in "There is not" or "I don't see one".
    return "no" if NEGATION.search(first) and is_bare else None
