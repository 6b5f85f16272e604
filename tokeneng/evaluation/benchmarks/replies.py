"""What a reply to a yes/no question plainly says."""

import re

from ...modeling.check.things import FUNCTION_WORDS, word_set

PREAMBLE = re.compile(r"(?s).*(</think>|assistant:)|</?s>|^\W*a:")  # Reasoning, an echoed prompt, or a label.
VERDICT = re.compile(
    r"(^\W*|\banswer( is)?\W+|, )(?P<word>yes|no|yeah|nope|true|false|[01])"
    r"\b(?! (idea|clue|way|doubt|or|and|one|image)\b|[/-]\w)"
)
UNSURE = re.compile(
    r"\b(no (idea|clue|one|image|way (to|of))|yes (or|and) no|maybe|perhaps|unsure|unclear|uncertain|unknown|unable"
    r"|doubt|unlikely|(hard|difficult|impossible) to)|(n't|not) (see|view|open) (the |any |an )?(image|picture|photo)"
    r"|(not|n't) (\w+ ){0,2}(know|sure|certain|clear|tell|say|determine|answer|possible|enough|able|confirm|help)"
)
NEGATION = re.compile(r"\b(no|not|none|never|neither|nor|cannot|without|lacks?|zero|absent|missing)\b|n't\b")
INSTEAD = re.compile(r"\b(instead of|rather than)\b")
CLAUSE_BREAK = re.compile(r"[,;:]|\b(?:but|although|though|however|only|just|and|next to|beside)\b")
FILLERS = word_set("any image picture photo scene see seen visible present shown think really don doesn isn aren sorry")
QUALIFYING = word_set("two three four five six seven eight nine ten on under above below behind beside inside outside")
SAME = {"people": "person", "men": "man", "women": "woman", "children": "child", "knives": "knife", "mice": "mouse"}


def topic(text: str) -> set[str]:
    """A text's telling words, roughly in the singular. "In the image" places nothing, but "on the table" does."""
    text = re.sub(r"\b(in|on) (the|this) (image|picture|photo)|\bhot dog", lambda m: "hotdog" * (not m[1]), text)
    words = [word for word in re.findall(r"[a-z]+", text) if word in QUALIFYING or word not in FUNCTION_WORDS | FILLERS]
    return {re.sub(r"(ies|y|e?s|e)$", "", SAME.get(word, word)).rstrip("s") for word in words}


def stated_verdict(sentence: str) -> str | None:
    """A yes or no that opens a sentence, or that ends it or one of its clauses."""
    for match in VERDICT.finditer(sentence):
        stands_alone = not re.match(r" +\w", sentence[match.end() :])
        if stands_alone or (not match.start() and match["word"] in ("yes", "no", "yeah", "nope")):
            return "yes" if match["word"] in ("yes", "yeah", "true", "1") else "no"
    return None


def plain_reading(answer: str, question: str) -> str | None:
    """What its first sentence states, or else whether the first clause on the question's topic is negated."""
    first = re.split(r"[.\n]", PREAMBLE.sub("", answer.lower().replace("’", "'")).strip())[0]
    if not re.match(r"\W*(yes|no) (or|and) ", first) and (verdict := stated_verdict(first)):
        return verdict
    if UNSURE.search(first) or first.endswith("?"):
        return None
    asked = topic(question.lower().partition("?")[0])
    clauses = CLAUSE_BREAK.split(INSTEAD.sub(", not", first))
    for clause, following in zip(clauses, [*clauses[1:], ""], strict=True):
        if asked and asked <= topic(clause):
            if is_bare_denial(following, asked):  # "As for a dog, there is none."
                return "no"
            negation = NEGATION.search(clause)
            is_aside = negation and asked <= topic(clause[: negation.start()]) and topic(clause[negation.end() :])
            return "no" if negation and not is_aside else "yes"
    return "no" if is_bare_denial(first, asked) else None


def is_bare_denial(text: str, asked: set[str]) -> bool:
    """As in "There is not" or "I don't see one"."""
    return bool(NEGATION.search(text)) and topic(NEGATION.sub(" ", text)) <= asked
