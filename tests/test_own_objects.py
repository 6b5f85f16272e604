"""`custom` on captions: what they claim, what a list of objects means, and the scorer against labels."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import cli
from tiny import REFERENCE

import tokeneng
from tokeneng.evaluation.benchmarks import open_benchmark
from tokeneng.evaluation.benchmarks.own.claims import find_claims
from tokeneng.evaluation.benchmarks.own.taxonomy import Taxonomy

TAXONOMY = Taxonomy()
ROOT = Path(__file__).parents[1]

# Each claimed thing stands in brackets.
CAPTIONS = """
A [man] is seated on the [grass].
A [dog] is tied to a [post].
An orange [sneaker] lies on a [mat].
An [orange] lies on a [mat].
Two [oranges] and an [apple] sit in a [bowl].
An orange and white [cat] sleeps. Its coat is orange.
An orange striped [cat] watches a [bird].
A [table lamp] stands on a [table].
A dog [bowl] is near the bus stop.
A [bus] stops at a [traffic light].
Two [dogs] play with a [ball], and the [boats] sink.
A [train] passes the train station.
[People] ski down the slope, and they watch.
A [woman] ties her [shoe] while a [man] waters the [plants].
A [man] wearing a [tie] holds a [remote].
A [hot dog] and a [teddy bear] lie on a [plate].
A [bear] walks past a [tree].
The [man]'s [bicycle] leans on a [fence].
There is a [cat], but no dog.
There is no dog, only a [cat].
No dog is here, and a [cat] sleeps.
There are no people, cars or other vehicles on the [bridge].
There are no visible animals or people in the image.
A [man] without a hat holds a [dog].
The [woman] is not wearing a helmet, and rides a [bike].
The image does not contain any cars, trucks, or buses.
I can't see a dog. The cat is not visible.
The [dog] is not on the [couch].
Neither a cat nor a dog is near the [bed].
It has not only a [sink] but also a [toilet].
It is a [truck] rather than a car.
The [cake] is shaped like a train.
A [cloud] resembles an elephant.
The [knife] is used for cutting bread.
A [sign] reads "No Dogs" and "Bus lane".
Is there a dog? The [cat] looks at the camera.
The room has a [toilet], [sink] and [mirror].
1. **[Chairs]**: Four [chairs] surround a glass [table].
There appears to be a [laptop], possibly next to a [cup] or [mug].
A dog-shaped [pillow] lies beside a [trash can].
A [rhinoceros] grazes beside a [forklift].
The [men] and [children] hold [knives] and [umbrellas].
A [stop sign] and two [fire hydrants] line the street.
A [skier] in a red [jacket] stands on [skis].
A small [kitten] faces the [window].
The kitchen features a [stove] and a [refrigerator].
"A [dog] and a [horse] in a field."
A [cat] and [dog] play.
A mother [elephant] and her baby.
The [cat]'s fur is a bright orange.
A zebra crossing lies ahead.
The [tree] bears [fruit].
A Ford Mustang is parked.
A [person] is about to board the [plane].
"""


@pytest.mark.parametrize("marked", CAPTIONS.strip().splitlines())
def test_claims(marked):
    text = re.sub(r"[\[\]]", "", marked)
    assert [text[claim.start : claim.stop] for claim in find_claims(text, TAXONOMY)] == re.findall(r"\[(.+?)\]", marked)


def scores(folder, objects, caption, *others, **options):
    rows = {"a.jpg": objects} | {f"{number}.png": other for number, other in enumerate(others)}
    (folder / "truth.json").write_text(json.dumps(rows))
    (folder / "answers.json").write_text(json.dumps({"a.jpg": caption}))
    return tokeneng.score("custom", folder / "answers.json", folder / "truth.json", **options)


@pytest.mark.parametrize(
    ("objects", "caption", "invents"),
    [
        ("dog bowl, mat", "A dog sleeps.", True),
        ("dog bowl, mat", "A dog bowl is on a mat. The bowl is red.", False),
        ("car seat, mat", "A car waits.", True),
        ("hot dog", "A dog sleeps.", True),
        ("teddy bear", "A teddy bear sits. The bear is brown.", False),
        ("teddy bear", "A stuffed elephant sits.", False),
        ("red car, mat", "A car waits.", False),
        ("2 dogs; Cats (3); horse x2", "Two dogs, a kitten and a pony play.", False),
        ("two black dogs", "A puppy plays.", False),
        ("bowl of oranges", "An orange lies in a bowl.", False),
        ("pizza slices", "A pizza.", False),
        ("sofa, woman", "A person sits on a couch.", False),
        ("dog", "A poodle. The animal sleeps.", False),
        ("poodle", "A dog sleeps.", False),
        ("poodle", "A beagle sleeps.", True),
        ("dog, mat", "A rhinoceros stands on a mat.", True),
        ("dog, mat", "A guitar lies by a lamp.", True),
        ("lamp, mat", "A lamp stands on a table.", True),
        ("wine glass", "A glass stands there.", False),
        ("bicycle", "A bike.", False),
        ("bicycle", "A motorcycle.", True),
        ("none", "A dog.", True),
        ("toy cow, planter", "Toys lie by a potted plant.", False),
    ],
)
def test_what_a_list_bears_out(tmp_path, objects, caption, invents):
    assert scores(tmp_path, objects, caption)["chair_s"] == 100 * invents


def test_the_users_own_words_are_judged(tmp_path):
    others = ["zorb, router bit", "hard hat"]
    for caption in ("Two zorbs roll.", "A router bit lies here.", "A hard hat lies here."):
        assert scores(tmp_path, "drill bit", caption, *others)["chair_s"] == 100
    assert scores(tmp_path, "drill bit", "Two drill bits.", *others)["recall"] == 100
    (tmp_path / "words.txt").write_text("zorb, hamster ball\n")
    assert scores(tmp_path, "zorb", "A hamster ball.", synonyms=tmp_path / "words.txt")["recall"] == 100


def test_it_says_what_it_could_not_judge(tmp_path):
    found = scores(tmp_path, "dog, couch", "A dog in a sweater lies on a couch by a lamp, under a window.")
    assert (found["chair_s"], found["unjudged"]) == (0, {"lamp": 1, "sweater": 1, "window": 1})
    printed = cli("score", "custom", "--answers", tmp_path / "answers.json", "--truth", tmp_path / "truth.json").output
    assert "lamp (1), sweater (1), window (1)" in printed


def stem(name):
    return re.sub(r"(ies|ves|es|s|y|fe?|e)$", "", name.lower().split()[-1])


def agreement(folder):
    """The figures of docs/evaluation.md. A thing counts once in a caption, by its last word."""
    rows = [json.loads(line) for line in (REFERENCE / "labelled_captions.jsonl").read_text().splitlines()]
    (folder / "truth.json").write_text(json.dumps({row["image"]: row["objects"] for row in rows}))
    benchmark, counts = open_benchmark("custom", folder / "truth.json"), Counter()
    for row, item in zip(rows, benchmark.items, strict=True):
        labelled = {stem(name) for name in row["claims"]}
        invented = {stem(name) for name, verdict in row["claims"].items() if verdict == "invented"}
        verdicts = [(stem(row["caption"][c.start : c.stop]), by) for c, by in benchmark.verdicts(item, row["caption"])]
        read = {name for name, _ in verdicts}
        flagged = {name for name, support in verdicts if support == set()}
        unjudged = {name for name, support in verdicts if support is None} - flagged
        counts.update(read=len(read), labelled=len(labelled), agreed=len(read & labelled), flagged=len(flagged))
        counts.update(invented=len(invented), caught=len(flagged & invented), named=len(unjudged & invented))
    return counts


def test_the_docs_give_its_agreement_with_the_labels(tmp_path):
    counts, page = agreement(tmp_path), (ROOT / "docs" / "evaluation.md").read_text()
    pairs = [("agreed", "read"), ("agreed", "labelled"), ("caught", "flagged"), ("caught", "invented")]
    for part, whole in [*pairs, ("named", "invented")]:
        assert f"{counts[part] / counts[whole]:.0%} ({counts[part]} of {counts[whole]})" in page


@pytest.mark.skipif(not Path("/usr/share/wordnet/data.noun").exists(), reason="needs Debian's wordnet-base")
def test_the_taxonomy_is_what_its_script_builds():
    code = "from build_taxonomy import *; print(taxonomy(Path('/usr/share/wordnet')), end='')"
    built = subprocess.run([sys.executable, "-c", code], cwd=ROOT / "scripts", capture_output=True, text=True).stdout
    assert built == (ROOT / "tokeneng/evaluation/benchmarks/own/wordnet.txt").read_text()
