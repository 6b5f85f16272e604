import functools
import gc
import os
import shutil
import tempfile
from pathlib import Path

os.environ["HF_MODULES_CACHE"] = tempfile.mkdtemp(prefix="tokeneng-modules-")
os.environ["OMP_NUM_THREADS"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import pytest
import tiny
import without_torchvision  # noqa: F401
from fake_hub import FakeHub
from support import Case

import tokeneng
from tokeneng.cards import catalog

EXPORTABLE = [
    (family, method)
    for family, config in tiny.FAMILIES.items()
    for method in tiny.METHODS
    if not catalog.refusal(method, config["model_type"], "torch")
]
# The other pairs share all their code with these, and are only compared with the plain maths.
FEWER = {"smolvlm": ("paint", "seeme"), "qwen3_5": ("paint", "vcd"), "qwen3_vl": ("paint", "seeme", "vcd")}
FEWER = dict.fromkeys(tiny.NEWER, ("paint", "seeme")) | FEWER
PAIRS = [(family, method) for family, method in EXPORTABLE if method in FEWER.get(family, tiny.METHODS)]


def pytest_collection_finish():
    """The collector would otherwise walk all of torch and transformers again and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return functools.cache(lambda family: tiny.build(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def make_case(source, tmp_path_factory):
    @functools.cache
    def make(family, method):
        folder = tmp_path_factory.mktemp("export") / method
        settings = tiny.METHODS.get(catalog.first_method(method), {})
        if catalog.checks(method):  # Random weights would take some images for pages.
            settings = settings | {"page_threshold": 100}
        return Case(source(family), tokeneng.export(source(family), method, folder, settings=settings))

    return make


@pytest.fixture(params=PAIRS, ids="+".join)
def case(request, make_case):
    """The matrix: methods on families."""
    return make_case(*request.param)


@pytest.fixture(params=EXPORTABLE, ids="+".join)
def any_case(request, make_case):
    return make_case(*request.param)


@pytest.fixture(params=tiny.METHODS)
def llava_case(request, make_case):
    """Every method, for behaviour in which the family plays no part."""
    return make_case("llava", request.param)


@pytest.fixture
def llava_copy(tmp_path):
    """The reference LLaVA, to be damaged or changed."""
    return shutil.copytree(tiny.TINY_LLAVA, tmp_path / "source")


@pytest.fixture
def photo_file(tmp_path):
    tiny.photo(0).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.fixture
def hub(tmp_path):
    with FakeHub(tmp_path / "hub-client") as server:
        yield server


@pytest.fixture(scope="session")
def data():
    if "TOKENENG_DATA" not in os.environ:
        pytest.skip("TOKENENG_DATA does not name the folder of benchmark files and photographs")
    return Path(os.environ["TOKENENG_DATA"])


@pytest.fixture
def synonyms(tmp_path):
    (tmp_path / "words.txt").write_text("dog, puppy\ncat, kitten\nhot dog\ntoilet\nchair, seat\ncar\n")
    return tmp_path / "words.txt"
