"""The self-check's reading and cutting of text, with no model."""

import random
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tokeneng.modeling import check
from tokeneng.modeling.check.judging import PAGE_QUESTION, Judge
from tokeneng.modeling.check.review import Reviewer, Trace, find_opening
from tokeneng.modeling.check.scope import asks_for_description
from tokeneng.modeling.check.sentences import finished_part
from tokeneng.modeling.check.things import WORD_LIST, plural_of, read_word_list

WORDS = Path(check.__file__).with_name(WORD_LIST)
KINDS = read_word_list(WORDS.read_text(encoding="utf-8"))


def reviewer(denied, page=False, **options):
    def ask(_, questions):
        no = [re.search(rf"there (an? )?({denied}) in", one) or one == PAGE_QUESTION and not page for one in questions]
        return [-20.0 if is_no else 20.0 for is_no in no]

    return Reviewer(KINDS, Judge(SimpleNamespace(are_tiles=lambda: [False], ask=ask), 0.0, 2.0), **options)


def review(marked, denied, **options):
    """A "¦" marks where the model could have written a full stop."""
    stops = {match.start() - index for index, match in enumerate(re.finditer("¦", marked))}
    return reviewer(denied, **options).review(marked.replace("¦", ""), Trace(stops))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("A man holds a tennis racket at a train station.", ["man", "tennis racket"]),
        ("There is a white sink, and the boats sink.", ["sink", "boats"]),
        ("The woman's dog stands by two knives and some children.", ["woman", "dog", "knives", "children"]),
        ("A man faces the camera in the foreground of the image.", ["man"]),
        ("The vase is made of glass, and there are no flowers or books.", ["vase"]),
        ('A sign "Dog and Duck" is above the door.', []),
        ("The poster on the wall says bring a bottle.", []),
        ("A cake is shaped like a train.", ["cake"]),
        ("It is the bus to Elephant Castle.", ["bus"]),
        ("It has:\n- **Sink**: a white one\n- **Microwave:** old", ["sink", "microwave"]),
    ],
)
def test_things_found(text, names):
    assert [thing.name for thing in review(text, "").things if thing.name not in ("sign", "poster")] == names


def test_questions_are_grammatical_and_asked_once():
    judge = reviewer("")
    judge.review("There is an apple, broccoli, two buses, people and a glass. The apple is by a uniform.", Trace(()))
    things = ["Is there an apple", "Is there broccoli", "Are there buses", "Are there people", "Is there a glass"]
    presence, number = zip(*judge.judge.odds, strict=True)
    assert list(presence) == [f"{thing} in the image?" for thing in [*things, "Is there a uniform"]]
    assert (number[0], number[2]) == ("How many apples are there?", "How many buses are there?")
    plurals = {"bench": "benches", "knife": "knives", "puppy": "puppies", "toy": "toys", "woman": "women"}
    assert {name: plural_of(name) for name in plurals} == plurals


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("It is a piece of furniture¦, possibly a sofa¦ or a cat¦.", "It is a piece of furniture, possibly a sofa."),
        ("The wall has various items¦, including a cat¦.", "The wall has various items."),
        ("The room has a cup¦, a cat¦, and a fork¦.", "The room has a cup and a fork."),
        ("The room has a cup¦, a fork¦, and a cat¦.", "The room has a cup and a fork."),
        ("The room has a cat¦, a cup¦, a bed, and a fork¦ by it.", "The room has a cup, a bed, and a fork by it."),
        ("We see a man with a hat¦ and a cat¦ on his lap.", "We see a man with a hat."),
        ("It is day. The plant seems to be a cat¦ or a similar plant¦.", "It is day."),
        (
            "The image depicts a small, brown dog with a cat. It sleeps.",
            "The image depicts a small, brown dog. It sleeps.",
        ),
        ("It is day. The book that shows a dog is by a cat.", "It is day."),
        ("It is day. There is a pair of cats.", "It is day."),
        ("The room has a cat and a dog, which are asleep. The bed is old.", "The bed is old."),
        ("It is day. On the table are a cat and a dog.", "It is day."),
        ("It is day. To the left of the bed¦, a cat sleeps.", "It is day."),
        ("It is day. A cat is approx. 3 ft. tall.", "It is day."),
        ("It has two pets:\n1. **Cat**:\n   The pet is grey.\n2. A dog.", "It has two pets:\n1. A dog."),
        ("A cat sleeps here.\n\nIt is a kitchen.", "It is a kitchen."),
        ("Sure!\n\n### Description\n\nA dog is here. A cat is too.", "Sure!\n\n### Description\n\nA dog is here."),
        ("A child goes down a slide. A cat is here.", "A child goes down a slide."),
        ("It is day. On the left, there is a large metal¦ cat.", "It is day."),
        ("It is day. There are cats¦ and a dog¦.", "It is day."),
        ("It is day. The box has a red, white, and blue cat¦.", "It is day."),
        ("It is day. A cat and a dog are asleep.", "It is day."),
        ("It is day. There is a dog between a cat and a bed.", "It is day. There is a dog."),
        ("The dog is on a bed¦ (an old one¦ with a cat).", "The dog is on a bed."),
        ("It is day. The dog is next to¦ a cat.", "It is day."),
        (
            "A dog is here. A cat sleeps. It is grey. Its tail is long. The bed is old.",
            "A dog is here. The bed is old.",
        ),
        ("A cat is here. The bed is old.", "The bed is old."),
        ("It is day.\n\nA cat sleeps. The bed is old.", "It is day.\n\nThe bed is old."),
        ("It has:\n\n1. A cat.\n2. A dog.\n3. A bed.", "It has:\n\n1. A dog.\n2. A bed."),
        ("It has:\n- **Cat**: Asleep. Very old.\n  - Grey\n- **Dog**: Awake.", "It has:\n- **Dog**: Awake."),
        ("It is day.\n\n### Pets\n- A cat.\n\n### Rest\n- A bed.", "It is day.\n\n### Rest\n- A bed."),
        ("It is day. It has:\n- A cat.\n\nThe bed is old.", "It is day.\n\nThe bed is old."),
        ("The dog is on a bed¦ with a cat and a", "The dog is on a bed."),
        ("A cat is here. A cat is there.", "A cat is here."),
        ("Both women are holding cats¦ and knives¦.", "Both women are holding knives."),
        ("It is day. Two women are also feeding cats¦ and dogs¦.", "It is day."),
        ("The fence is very old¦, and guards both the dog¦ and the cat¦.", "The fence is very old."),
        ("It is day. The room has both a cup¦ and a cat¦.", "It is day."),
        ("It is day. The box has either cups¦ or cats¦.", "It is day."),
        ("The dog is lying down¦ between a bed¦ and a cat¦.", "The dog is lying down."),
        ("The man has a cup in both hands¦, and feeds a cat¦.", "The man has a cup in both hands."),
    ],
)
def test_cuts(before, after):
    assert review(before, "cats?").text == after


@pytest.mark.parametrize(
    "text",
    [
        '{"objects": ["a cat", "the dog"]}',
        "Here is the code:\n```python\nthe cat is a dog\n```",
        "Il y a un cat sur la table et une lampe.",
        'The note is white. It begins "Feed the cat. Then the cat sleeps."',
        "The sign is red. It says beware of the cat.",
        "The board reads:\n\nCoffee and cake\nSoup with a cat",
        "The sign says:\n- Fresh cat\n- Dogs",
        'A poster with a cat reads "OPEN 9 TO 5".',
        "It is day. Beware of the cat is written on the door.",
        "Here is the data:\n{\n  name: a cat,\n  n: 2\n}",
        "The bed is empty, with no cat on it.",
        "It is a table.\n\n| pet | age |\n| a cat | 3 |",
    ],
)
def test_left_alone(text):
    assert review(text, "cat").text == text


def test_a_page_is_left_alone_unless_the_caller_insists():
    assert not review("The image is a shopping list. Buy a cat.", "cat").checked
    text = "It is white. Feed a cat."
    assert not review(text, "cat", page=True).checked
    assert review(text, "cat", page=True, forced=True).text == "It is white."


def test_only_doubted_things_are_looked_for_in_tiles():
    answers = [{"dog": 3, "cup": -3, "cat": -3, "bed": 0.5}, {"cup": 2, "cat": 0.5, "bed": 0}, {"cat": -1, "bed": 0}]
    asked = []

    def ask(glimpse, questions):
        asked.append([question.split()[3] for question in questions])
        return [answers[glimpse][name] for name in asked[-1]]

    judge = Judge(SimpleNamespace(are_tiles=lambda: [False, True, True], ask=ask), 0.0, 2.0)
    text = "A dog, a cup, a cat and a bed."
    found = Reviewer(KINDS, judge, forced=True).review(text, Trace((), [0, text.index(" bed")], [0.0, -1.0]))
    assert asked == [list(one) for one in answers]
    assert {thing.name: thing.odds for thing in found.things} == {"dog": 3, "cup": 1, "cat": -0.5, "bed": -0.5}


def test_a_count_is_asked_of_the_whole_image_and_weighed():
    answers = [{"dog": -1, "cat": 1, "dogs": 8, "cats": -2}, {"cat": 2.5}]

    def ask(glimpse, questions):
        return [answers[glimpse].pop(question.split()[2 if "many" in question else 3]) for question in questions]

    judge = Judge(SimpleNamespace(are_tiles=lambda: [False, True], ask=ask), 0.0, 2.0, count_weight=0.5)
    found = Reviewer(KINDS, judge, forced=True).review("A dog and a cat.", Trace(()))
    assert {thing.name: thing.odds for thing in found.things} == {"dog": 1, "cat": -1.5} and answers == [{}, {}]


@pytest.mark.parametrize(
    ("odds", "before", "after"),
    [
        ({"cat": -1, "bed": 3}, "A cat is on a bed.", "A cat is on a bed."),
        ({"cat": -3, "bed": 3}, "A cat is on a bed.", ""),
        ({"cat": -1, "bed": 1}, "A cat is on a bed.", ""),
        ({"cat": -1, "bed": 3}, "A bed is here. A cat is on the bed.", "A bed is here."),
        ({"cat": -1, "bed": 3}, "There is a bed with a cat.", "There is a bed."),
    ],
)
def test_a_narrow_denial_does_not_cost_the_only_mention_of_a_sure_thing(odds, before, after):
    witness = SimpleNamespace(are_tiles=lambda: [False], ask=lambda _, asked: [odds[one.split()[3]] for one in asked])
    judge = Reviewer(KINDS, Judge(witness, 0.0, 2.0, margin=2.0), forced=True)
    assert judge.review(f"It is day. {before}", Trace(())).text == f"It is day. {after}".strip()


def test_things_say_what_became_of_them():
    found = review("It is day. A cat is on a bed. A dog is here.", "cat")
    assert [(t.name, t.denied, t.kept) for t in found.things] == [
        ("cat", True, False),
        ("bed", False, False),
        ("dog", False, True),
    ]
    assert [found.untrimmed[slice(*thing.spans[0])] for thing in found.things] == ["cat", "bed", "dog"]


DESCRIBING = [
    "",
    "Describe this image.",
    "Please help me describe the image in detail.",
    "DESCRIBE THE PHOTO",
    "Can you describe this picture in 50 words?",
    "Write a short caption for this photo.",
    "Write alt text for a blind user.",
    "What is in this image?",
    "What’s in the picture?",
    "What do you see?",
    "What is this?",
    "What can be seen in the attached image?",
    "List the objects in this image.",
    "Describe both images in a couple of sentences.",
    "Explain the visual content of the image in great detail.",
    "I need a caption for this photo.",
    "Describe the dog in this image.",
    "Provide a detailed description of the given image.",
]
OTHERS = [
    "Transcribe the text in this image.",
    "Describe the text in this image.",
    "Write a story about this picture.",
    "Describe this image as a poem.",
    "Describe how to cook this dish.",
    "Describe this room and suggest what I should add.",
    "Describe what might happen next.",
    "Describe the image in JSON.",
    "Describe this image in French.",
    "Décris cette image.",
    "描述这张图片",
    "Is there a dog in the image?",
    "Is this a good caption?",
    "What is in the box?",
    "What should I pack for this place?",
    "Write a funny caption.",
    "Describe what I should do with this room.",
    "Describe the words in this image.",
    "What is the caption?",
    "2+2=?",
    'Describe this image: {"objects": []}',
]


@pytest.mark.parametrize("request_text", DESCRIBING + OTHERS)
def test_requests(request_text):
    assert asks_for_description(request_text, KINDS) == (request_text in DESCRIBING)


PIECES = ["A cat is on a bed.", "It is old.", "The room has a cup, a cat, and a fork.", "It has:", "**Cat**: grey."]
PIECES += ['It reads "a cat. A dog."', "The dog is on the rug near a cat", "Dr. Lee's 3.5 m wall is 6\" thick!", "Pets"]
GAPS = [" ", " ", "\n", "\n\n", "\n- ", "\n  - ", "\n1. ", "\n2. ", "\n\n### "]


@pytest.mark.parametrize("seed", range(60))
def test_random_answers(seed):
    rng = random.Random(seed)
    text = rng.choice(PIECES[:3]) + "".join(rng.choice(GAPS) + rng.choice(PIECES) for _ in range(rng.randrange(12)))
    stops = Trace({match.start() for match in re.finditer(r"[ ,.]", text) if rng.random() < 0.4})
    assert reviewer("unicorn").review(text, stops).text == text

    judge = reviewer("cat")
    whole = judge.review(text, stops)
    assert whole.text and set(re.findall(r"[A-Za-z]+", whole.text)) <= set(re.findall(r"[A-Za-z]+", text))
    assert "cat" not in judge.named(whole.text) or whole.text == find_opening(text)
    judge.judge.margin = rng.choice([0, 15])
    judge.judge.threshold = -judge.judge.margin
    whole = judge.review(text, stops)
    for part in {finished_part(text[:length]) for length in range(len(text))}:
        assert whole.text.startswith(judge.review(part, stops, finished=False).text)


def test_the_word_list_is_what_its_script_builds():
    assert "WordNet 3.0 Copyright 2006 by Princeton University" in WORDS.read_text(encoding="utf-8")
    if not Path("/usr/share/wordnet").is_dir():
        pytest.skip("Debian's wordnet-base is not installed")
    code = "import build_word_list as b; print(b.word_list(b.Path('/usr/share/wordnet')), end='')"
    scripts = Path(__file__).parents[1] / "scripts"
    assert subprocess.check_output([sys.executable, "-B", "-c", code], cwd=scripts) == WORDS.read_bytes()
