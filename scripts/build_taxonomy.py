"""python scripts/build_taxonomy.py WORDNET: write what each rarer thing is a kind of, from WordNet 3.0's database."""

import re
import sys
from collections import defaultdict
from pathlib import Path

from build_word_list import WordNet, word_kinds

FOLDER = Path(__file__).parents[1] / "tokeneng" / "evaluation" / "benchmarks" / "own"
HEADER = """\
# The things that everyday.txt lacks, in the same form.
#
# Derived from WordNet 3.0, whose notice follows.
#
"""
# The senses in which everyday.txt means some of its names. Their kinds in WordNet become kinds of those.
ANCHORS = """
person.1 animal.1 dog.1 cat.1 bird.1 duck.1 pigeon.1 horse.1 sheep.1 goat.1 cattle.1 bear.1 elephant.1 zebra.1 fish.1
car.1 truck.1 bus.1 train.1 bicycle.1 motorcycle.1 aircraft.1 airplane.1 boat.1 vessel.2 building.1 house.1 tree.1
shrub.1 flower.1 plant.2 furniture.1 chair.1 sofa.1 bed.1 table.2 lamp.1 lamp.2 clock.1 appliance.2 computer.1
musical_instrument.1 guitar.1 bag.1 box.1 bottle.1 bowl.3 cup.1 glass.2 pot.1 pan.1 knife.1 spoon.1 tool.1 book.1 toy.1
ball.1 clothing.1 shirt.1 coat.1 trouser.1 dress.1 shoe.1 hat.1 cap.1 food.1 food.2 edible_fruit.1 apple.1 vegetable.1
meat.1 bread.1 cheese.1 sandwich.1 pizza.1 dessert.1 pastry.2 cake.3 beverage.1 wine.1 beer.1
"""
RENAMED = {"edible_fruit": "fruit", "trouser": "pants"}
ANIMALS, FOOD, PEOPLE = 5, 13, 18  # WordNet's files.


def everyday_names():
    lines = [line for line in (FOLDER / "everyday.txt").read_text().splitlines() if not line.startswith("#")]
    return {name.strip() for line in lines for name in line.partition(":")[0].split(",")}


def usual_sense(wordnet, word):
    """The visible sense that is tagged most. Of untagged ones, food comes first and people last."""
    senses = list(enumerate(wordnet.senses[word], 1))
    visible = [(n, sense) for n, sense in senses if wordnet.is_visible(sense) and sense not in wordnet.names[word]]

    def rank(entry):
        number, sense = entry
        return -wordnet.uses[word][number], wordnet.files[sense] != FOOD, wordnet.files[sense] == PEOPLE, number

    return min(visible, key=rank)[1] if visible else None


def is_plain(wordnet, word, sense):
    """Whether a caption can hardly mean anything else by a word."""
    rivals = [other for other in wordnet.senses[word] if other != sense and wordnet.is_visible(other)]
    is_living = wordnet.files[sense] in (ANIMALS, PEOPLE)
    rivals = [other for other in rivals if not (is_living and wordnet.files[other] == wordnet.files[sense])]
    return not rivals and word not in wordnet.adjectives


def taxonomy(folder):
    wordnet = WordNet(folder)
    everyday = everyday_names()
    words = defaultdict(list)  # By sense.
    vague = {}
    for name, kind in word_kinds(wordnet).items():
        word = name.replace(" ", "_")
        is_new = not kind.startswith("other") and name not in everyday and word in wordnet.senses
        if is_new and (sense := usual_sense(wordnet, word)):
            if is_plain(wordnet, word, sense):
                words[sense].append(name)
            else:
                vague[name] = sense
    anchors = {
        wordnet.senses[word][int(number) - 1]: RENAMED.get(word, word.replace("_", " "))
        for word, number in re.findall(r"(\w+)\.(\d+)", ANCHORS)
    }
    person = wordnet.senses["person"][0]

    def nearest(sense):
        if sense in anchors or sense in words:
            return {anchors.get(sense) or words[sense][0]}
        return above(sense)

    def above(sense):
        return set().union(*map(nearest, wordnet.parents[sense]))

    lines = []
    for name, sense in vague.items():
        parents = {"person"} if person in wordnet.ancestors(sense) else nearest(sense)
        lines.append(f"{name}: {', '.join([*sorted(parents), '@vague'])}")
    for sense, names in words.items():
        if person in wordnet.ancestors(sense):  # One person can be a woman, a skier and a tourist at once.
            lines.append(f"person, {', '.join(names)}:")
        elif sense in anchors:
            lines.append(f"{anchors[sense]}, {', '.join(names)}:")
        else:
            lines.append(f"{', '.join(names)}: {', '.join(sorted(above(sense)))}".strip())
    notice = "".join(f"# {line}".strip() + "\n" for line in wordnet.notice)
    return HEADER + notice + "".join(f"{line}\n" for line in sorted(lines))


if __name__ == "__main__":
    (FOLDER / "wordnet.txt").write_text(taxonomy(Path(sys.argv[1])), encoding="utf-8")
