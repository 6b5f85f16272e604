"""The loop guard."""

import json
import random

import pytest
import torch
from support import ONE, ROWS

from tokeneng.evaluation.words import is_looping_caption
from tokeneng.modeling.features.guard import find_repeat, is_looping
from tokeneng.modeling.features.spelling import Spelling

SAID = "a cat is on it."
SCRIPTS = [
    "桌子上有一只白色的猫。",
    "机の上に白い猫がいます。",
    "मेज़ पर एक बिल्ली बैठी है। ",
    "На столе сидит белая кошка. ",
    "میز پر ایک بلی بیٹھی ہے۔ ",
    "2 dogs are on the grass. ",
    "¡Hay un gato en la mesa! ",
]
ANSWERS = [
    "{n}. Is there a thing {n}?\n{said}\n",
    "Q{n}: Is there a thing {n}? {said}\n",
    "Is there a thing {n}? {said} ",
    "Image {n}: There is a park. {said}\n\n",
    "### Image {n}\n\n{said}\n\n",
    "问题{n}：图中有狗吗？没有，图中没有这样的东西。\n",
]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (f" {SAID} So is a dog! {SAID} More", f" {SAID} So is a dog! {SAID}"),
        (f"{SAID}\n\n{SAID}", f"{SAID}\n\n{SAID}"),
        ("Yes. No. Yes. No. Yes. No. Yes. No. Yes.", "Yes. No. Yes. No. Yes. No. Yes. No."),
        (f"```\n{SAID}\n```\n{SAID} {SAID} x", f"```\n{SAID}\n```\n{SAID} {SAID}"),
        *((line * 6, (line * 2).strip()) for line in SCRIPTS),
        (f"Is it a cat? {SAID} " * 5, f"Is it a cat? {SAID} " * 2 + "Is it a cat?"),
        (f"{SAID}\n" * 5, (f"{SAID}\n" * 3).strip()),
        (f"- a list\n\nIt is so: {SAID} {SAID} {SAID} x", f"- a list\n\nIt is so: {SAID} {SAID} {SAID}"),
        ("There is a cat" + " and a white cat" * 6, "There is a cat" + " and a white cat" * 6),
        ("มีแมวสีขาวอยู่บนโต๊ะไม้ " * 4, "มีแมวสีขาวอยู่บนโต๊ะไม้ " * 4),
        (f"**Note** {SAID} " + f"{SAID} " * 3, f"**Note** {SAID} {SAID} {SAID}"),
        ("The dog is on the grass\n" * 9, ("The dog is on the grass\n" * 3).strip()),
        ("It is about 3. It is about 3. Yes", "It is about 3. It is about 3."),
    ],
)
def test_repeats(text, kept):
    assert text[: find_repeat(text)] == kept and find_repeat(text)


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{number}. {SAID}\n" for number in range(1, 5)),
        f"- {SAID}\n" * 3,
        f"| {SAID} | {SAID} |\n" * 3,
        f"Code:\n```python\n{SAID}\n{SAID}\n~~~\n{SAID}\n{SAID}\n```",
        f"Code:\n    {SAID}\n    {SAID}\n",
        "It is about 3. It is about 3.",
        "It is about 3. It is about 3.5 metres.",
        f"Yes. {SAID} No. {SAID}",
        *("".join(form.format(n=n, said=SAID) for n in range(1, 7)) for form in ANSWERS),
        "".join(f"The {verse} goes by.\nAnd so the river runs.\nAnd so the day is done.\n\n" for verse in "abcd"),
        "The flag of the U.S. is here. The flag of the U.S. Navy is there.",
        "Bob," + "N/A," * 25,
        "Tea is $3.99. Jam is $4.99. Ham is $5.99. Rye is $6.99.",
        "Tea $3.99\nJam $3.99\nHam $3.99\nRye $3.99\n",
        "Tea\nSold out.\nJam\nSold out.\nHam\nSold out.\nRye\nSold out.",
        "| 0 | 0 | none |\n" * 30,
    ],
)
def test_left_alone(text):
    assert find_repeat(text) is None and not is_looping_caption(text)


@pytest.mark.parametrize("seed", range(20))
def test_any_tokenisation_stops_at_the_same_place(seed):
    rng = random.Random(seed)
    text = "".join(rng.choice(["a b c d. ", "e f. ", "g h i j 1. ", "k l m n? ", "\n- o p q r.\n"]) for _ in range(40))
    cuts = [0, *sorted(rng.sample(range(1, len(text)), len(text) // 3)), len(text)]

    def decode(tokens):
        return text[cuts[tokens[0]] : cuts[tokens[-1] + 1]]

    stop = next(count for count in range(1, len(cuts)) if is_looping(range(count), decode))
    assert cuts[stop - 1] <= find_repeat(text) <= cuts[stop]


@pytest.mark.parametrize("line", [*SCRIPTS, "มีแมวสีขาวอยู่บนโต๊ะไม้ ", "and a white cat on a mat "])
def test_loops_end_in_byte_tokens(line):
    tokens = list((line * 9).encode())

    def decode(part):
        return bytes(part).decode(errors="replace")

    stop = next(count for count in range(1, len(tokens)) if is_looping(tokens[:count], decode))
    assert 2 <= decode(tokens[:stop]).count(line.strip()) <= 4
    assert is_looping_caption(line * 9) == (line in SCRIPTS)


def test_published_captions(data):
    def captions(name):
        path = data / "chair" / f"captions_ratio_0.25_{name}.jsonl"
        return [json.loads(line)["caption"] for line in path.read_text().splitlines()]

    looping = captions("alpha_0.7_beta_0.4")
    assert 0.42 < sum(len(text[: find_repeat(text)]) for text in looping) / sum(map(len, looping)) < 0.52
    assert not any(map(find_repeat, captions("alpha_0.1_beta_0.3")))


@pytest.mark.parametrize("beams", [1, 2])
def test_each_row_stops_by_itself(make_case, beams):
    case, rows = make_case("llava", "paint"), [ONE, ONE, ROWS[1]]
    texts = [f"{SAID} " * 3, f"{SAID} a dog is on it. a cow is on it. ", f"{SAID} " * 3]
    forced = case.processor.tokenizer(texts, add_special_tokens=False, return_tensors="pt")["input_ids"]
    start = case.encode(*rows)["input_ids"].shape[1]
    assert Spelling(case.processor.tokenizer).decode(forced[0].tolist()).strip() == texts[0].strip()
    assert not hasattr(case.model.config, "vocabulary")

    def force(input_ids, scores):
        return torch.full_like(scores, -1e4).scatter(
            1, forced[:, input_ids.shape[1] - start, None].repeat_interleave(beams, 0), 0
        )

    def answers(**options):
        options |= {
            "max_new_tokens": forced.shape[1],
            "eos_token_id": 2,
            "logits_processor": [force],
            "num_beams": beams,
        }
        decoded = case.processor.batch_decode(
            case.generate(*rows, **options).sequences[:, start:], skip_special_tokens=True
        )
        return [text.strip() for text in decoded]

    whole = [text.strip() for text in texts]
    assert answers() == [f"{SAID} {SAID}", *whole[1:]]
    assert answers(stop_on_repeat=False) == whole
    with case.model.mitigation_disabled():
        assert answers() == whole
