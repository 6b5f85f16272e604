"""python scripts/build_word_list.py WORDNET: write the self-check's word list from WordNet 3.0's database folder.

Debian's package wordnet-base puts that folder at /usr/share/wordnet.
"""

import re
import sys
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path

OUTPUT = Path(__file__).parents[1] / "tokeneng" / "modeling" / "check" / "things.txt"
HEADER = """\
# The nouns that the self-check knows. Each line is a noun, a tab, and its kind:
#   thing   can be seen and counted, so the model is asked about it
#   stuff   the same, but takes no "a"
#   other   is not asked about, and neither is a thing that only qualifies it
# A kind ends in "?" if the word is mostly a verb or an adjective, and in "+" if it is plural with no "s".
#
# Derived from WordNet 3.0, whose notice follows.
#
"""
VISIBLE_FILES = {5, 6, 13, 18, 20}  # WordNet's files of animals, artifacts, food, people and plants.
FEWEST_USES = 0.15
# A sense under one of these is a place, a part, a material or a picture, which a yes/no question settles poorly.
UNASKABLE = """
representation.2 art.1 area.5 surface.1 decoration.1 way.6 opening.10 facility.1 fabric.1 part.2 building_material.1
"""
# What captions say of the picture itself, of its look, and of whatever holds the rest.
PICTURE_WORDS = """
item object thing piece part section portion element feature detail component unit layout arrangement mix
image picture photo photograph shot frame view viewer scene subject focus center centre middle foreground background
backdrop setting corner edge border side top bottom base front back rear end point spot patch layer level row line
stack pile bunch cluster array range assortment variety group pair couple lot block cut slice bite serving scoop
shape form figure pattern design style finish texture tint tone shade shadow highlight lighting light glow contrast
color colour stripe mark structure architecture construction nature landscape space room place home work product
model make brand character spirit talent match catch treat meal diet cuisine protection support connection
display addition accent decor cover covering seating storage transport transportation traffic guide reserve
rest stand body head face eye hand arm leg foot feet neck shoulder tail fur hair skin surface
floor ground ceiling court field yard garden park intersection market marketplace restaurant hotel store shop office
metal steel wood plastic leather brick stone concrete paper rubber ceramic marble tile chrome porcelain
granite walnut oak ventilation wear cutting recording video accessory compartment panel
someone somebody anyone user owner friend companion visitor member enthusiast occupant participant opponent
"""
# Words that captions never mean as nouns.
COLOURS = "white black gray grey red green blue yellow brown pink purple orange beige tan silver gold cream navy teal"
NOT_NOUNS = """
large small little big young old closer down well cozy total overall modern natural classic rustic separate upright
flat vertical horizontal facing pop casual formal standard plain clear open single double main primary minor major
right left upper lower outside inside dark bright soft solid square round oval rectangular neutral native domestic
wild regular professional commercial contemporary vintage antique stable neat straight raised mobile still striking
simple relative set area setup lush short spread weight
general specific particular typical common original public private local visual electric electrical medium
"""
# Things of today that WordNet lacks, or knows in another sense.
MORE_THINGS = """
smartphone cell_phone cellphone tablet earbuds drone hoodie frisbee countertop nightstand backsplash stovetop
cooktop stove_top microwave lid drawer t-shirt tank_top toilet_tank
game_controller traffic_light street_light fire_hydrant stop_sign wine_glass potted_plant oranges
"""
MASS_NOUNS = """
food fruit meat beef pork bacon ham pepperoni bread toast rice pasta spaghetti cheese butter sauce ketchup mustard
broccoli lettuce spinach cauliflower celery corn cereal soup ice_cream frosting icing chocolate sugar produce
coffee tea milk juice wine beer grass hay foliage greenery vegetation moss shrubbery furniture equipment gear
machinery luggage baggage clothing attire footwear jewelry bedding cutlery silverware glassware kitchenware cookware
soap toothpaste toilet_paper cargo fencing netting
"""
PLURALS = "people cattle police"


class WordNet:
    def __init__(self, folder):
        self.files = {}  # Each noun sense's lexicographer file,
        self.parents = {}  # and the senses above it.
        self.names = defaultdict(set)  # The senses in which a word is a proper name.
        self.senses = {}  # Each noun's senses, the commonest first.
        self.uses = defaultdict(Counter)  # How often each noun sense was tagged, by its number; 0 for other classes.
        self.notice = [line[4:].strip() for line in lines(folder / "data.noun") if line.startswith(" ")]
        for line in entries(folder / "data.noun"):
            offset, file, _, count, *rest = line.split()
            self.files[offset] = int(file)
            self.parents[offset] = re.findall(r" @i? (\d{8}) n", line.partition("|")[0])
            words = rest[: 2 * int(count, 16) : 2]
            for word in words:
                if word.lower() not in words:
                    self.names[word.lower()].add(offset)
        for line in entries(folder / "index.noun"):
            word, _, count, *rest = line.split()
            self.senses[word] = rest[-int(count) :]
        for line in entries(folder / "cntlist.rev"):
            key, number, count = line.split()
            word, _, code = key.partition("%")
            self.uses[word][int(number) if code.startswith("1") else 0] += int(count)
        self.irregular = [line.split()[:2] for line in entries(folder / "noun.exc")]
        self.adjectives = {line.split()[0] for line in entries(folder / "index.adj")}
        self.unaskable = {self.senses[word][int(n) - 1] for word, n in re.findall(r"(\w+)\.(\d+)", UNASKABLE)}
        self.ancestors = cache(self.ancestors)

    def ancestors(self, sense):
        return {sense}.union(*map(self.ancestors, self.parents[sense]))

    def is_visible(self, sense):
        top = sense in (self.senses["person"][0], self.senses["animal"][0], self.senses["plant"][1])
        return top or self.files[sense] in VISIBLE_FILES and not self.ancestors(sense) & self.unaskable

    def kind(self, word):
        """None for a word that is only a name."""
        uses = self.uses[word]
        # An untagged sense counts a little, and less the later it is listed.
        weights = {sense: uses[number] + 1 / number for number, sense in enumerate(self.senses[word], 1)}
        weights = {sense: weight for sense, weight in weights.items() if sense not in self.names[word]}
        if not weights:
            return None
        total = sum(weights.values())
        visible = sum(weight for sense, weight in weights.items() if self.is_visible(sense)) / total
        doubtful = uses[0] > total or word in self.adjectives and total < 3
        return ("thing" if visible >= FEWEST_USES else "other") + "?" * doubtful


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def entries(path):
    return [line for line in lines(path) if not line.startswith(" ")]


def listed(text):
    return [word.replace("_", " ") for word in text.split()]


def word_kinds(wordnet):
    nouns = [word for word in wordnet.senses if re.fullmatch(r"[a-z]{2,}([_-][a-z]{2,})?", word)]
    kinds = {word.replace("_", " "): kind for word in nouns if (kind := wordnet.kind(word))}
    kinds = {word: kind for word, kind in kinds.items() if not set(word.split()) & set(listed(NOT_NOUNS + COLOURS))}
    kinds |= dict.fromkeys(listed(MORE_THINGS), "thing")
    kinds |= {word: kinds.get(word, "other").replace("thing", "other") for word in listed(PICTURE_WORDS)}
    kinds |= dict.fromkeys(listed(MASS_NOUNS), "stuff")
    for plural, singular in wordnet.irregular:
        if kinds.get(singular) == "thing" and plural.isalpha() and plural not in kinds:
            kinds[plural] = "thing" if plural.endswith("s") else "thing+"
    kinds |= {word[:-3] + "men": "thing+" for word, kind in kinds.items() if word.endswith("man") and kind == "thing"}
    kinds |= dict.fromkeys(listed(PLURALS), "thing+")

    def is_needed(word):
        """A noun that is no thing matters only as the end of a compound, such as a train station."""
        if not kinds[word].startswith("other"):
            return True
        if " " in word:
            return any(kinds.get(part, "").startswith(("thing", "stuff")) for part in word.split())
        return word in listed(PICTURE_WORDS) or any(wordnet.uses[word].values())

    return {word: kinds[word] for word in sorted(kinds) if is_needed(word)}


def word_list(folder):
    wordnet = WordNet(folder)
    notice = "".join(f"# {line}".strip() + "\n" for line in wordnet.notice)
    return HEADER + notice + "".join(f"{word}\t{kind}\n" for word, kind in word_kinds(wordnet).items())


if __name__ == "__main__":
    OUTPUT.write_text(word_list(Path(sys.argv[1])), encoding="utf-8")
