"""What the self-check acts on: English prose that answers a request to describe the image."""

import re
from collections.abc import Mapping

from .things import PREPOSITIONS, look_up, word_set

PICTURE = r"(image|picture|photo|photograph|pic|scene|shot|snapshot|frame|painting|drawing|illustration)s?"
DESCRIBE = re.compile(
    r"\b(describ(e|ing)|descriptions?|captions?|alt (text|tag|attribute)"
    r"|what (do|can) you see|what you (can )?see|what can be seen|what am i looking at|^what( is|s) this$"
    r"|what( objects)?( is|s| are) (shown|depicted|pictured|visible|happening|going on)"
    r"|(what( is|s)( in| on)?|what does|(what|list) (\w+ ){0,2}objects (are )?in|tell me about"
    rf"|(analy[sz]e|explain|summari[sz]e)( the (visual )?contents? of)?) (\w+ ){{1,2}}{PICTURE})\b"
)
# Harmless words that together ask for advice, a guess or a transcription.
BEYOND_VIEW = re.compile(
    r"\bwhat (i|we|to|should|could|might|would|can (i|we))\b|\b(i|we) (should|could|can|might)\b|\bmight\b"
    r"|\b(the|its) (words?|characters|language|lines?|sentences?|paragraphs?) (in|on|of)\b"
    r"|\b(what is|whats|out) the caption\b"
)
CLOSED_QUESTION = re.compile(
    r"(^|[.?!:]\s*)(is|are|was|were|does|do(?! not| you mind)|did|(can|could|would)(?! you| i))\b"
)
# Any other word may ask for more than what is in view: a story, advice, a format or a language.
PLAIN_WORDS = word_set("""
    add analyse analyze anything both couple first last list mentioning second
    a about accessibility accessible accurate accurately actions activities all alt am an and any appear appears are
    around as at attached attribute avoid background be below best blind brief briefly but by can cannot caption
    captions careful carefully characters clear clearly color colors colour colours complete completely composition
    comprehensive comprehensively concise concisely contain contains content contents could create depict depicted
    depicts depth describe describing description descriptions descriptive detail detailed details do does dont each
    elements english environment every everything exactly explain extensive fact factual factually features few five
    focus focusing following for foreground four from full fully generate get give given going good great guess
    hallucinate happening have hello help here hey hi i if impaired important in include including informative into
    invent is it items its just keep key kindly language layout least length less lighting like line long look looking
    main make max maximum me mention might mind more most much my natural need no not now objective objectively
    objects of offer on one only or our out overall paragraph paragraphs people person pictured plain please positions
    possible precise precisely present produce provide provided quick quickly reader readers really render rich screen
    see seen sentence sentences setting several short shortly should show shown shows simple simply single so some
    someone specific speculate subject subjects summarise summarize summary surroundings tag take tell terms than
    thank thanks that the then there these things this thorough thoroughly three to two under up uploaded us use user
    users using very view visible visual visually want we well what whats which who whole with within without word
    words would write you your room kitchen bathroom bedroom office street place landscape interior
""")
ENGLISH = word_set("a an and are at has in is it its of on several some the there this three to two with")
FOREIGN = word_set("""
    au avec che con das de del der des di du een ein eine el em en est et het il ist la las le les
    los mit och que sur um uma un una und une y
""")
PAGE = re.compile(
    r"(^(the|this|an?)|\b(is|be|shows|depicts|displays|contains|presents|of)) "
    rf"((?!({'|'.join(sorted(PREPOSITIONS))}) )\S+ ){{0,5}}"
    r"(article|chart|diagram|document|e-?mail|flowchart|flyer|graph|infographic|invoice|letter|list|menu|message"
    r"|(web)?page|receipt|recipe|screenshot|spreadsheet|text|website|slide from)s?\b"
)
CODE = re.compile(r"[{}<>=|\\]|^\[")


def asks_for_description(request: str, kinds: Mapping[str, str]) -> bool:
    """Whether a user's turn, without its images, asks only what is in view. No text at all does."""
    request = re.sub(r"['’]", "", request.lower()).strip()
    if re.search(r"[{\[<\"“]", request) or CLOSED_QUESTION.search(request):
        return False
    words = re.findall(r"[^\W\d_]+", request)
    plain = " ".join(words)
    if request.strip(" .?") and (not DESCRIBE.search(plain) or BEYOND_VIEW.search(plain)):
        return False
    for before, word in zip(["", *words], words, strict=False):
        noun = look_up(word, kinds)
        is_pointed_at = before in ("the", "this", "these", "my") and noun is not None and noun.kind != "other"
        is_pointed_at = is_pointed_at and not describes_a_page(f"the {word}")
        is_alt_text = (before, word) == ("alt", "text")
        if not (word in PLAIN_WORDS or re.fullmatch(PICTURE, word) or is_pointed_at or is_alt_text):
            return False
    return True


def is_english_prose(text: str) -> bool:
    words = re.findall(r"[^\W\d_]+", text.lower())
    return sum(word in ENGLISH for word in words) > sum(word in FOREIGN for word in words) and not CODE.search(text)


def may_be_english(text: str) -> bool:
    """Alt text and tags often have none of the small words that tell a language."""
    return text.isascii() and not FOREIGN & set(re.findall(r"[a-z]+", text.lower())) and not CODE.search(text)


def describes_a_page(opening: str) -> bool:
    """Whether an answer begins by saying that the image is something to read."""
    return bool(PAGE.search(" ".join(opening.lower().split()[:16])))
