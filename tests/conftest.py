import functools
import os
import tempfile
from pathlib import Path

os.environ["HF_MODULES_CACHE"] = tempfile.mkdtemp(prefix="tokeneng-modules-")
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import tiny
from support import Case

import tokeneng
from tokeneng import catalog

PAIRS = [
    (family, method)
    for family, config in tiny.FAMILIES.items()
    for method in tiny.METHODS
    if not catalog.refusal(method, config["model_type"], "torch")
]


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    return functools.cache(lambda family: tiny.build(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def make_case(source, tmp_path_factory):
    @functools.cache
    def make(family, method):
        folder = tmp_path_factory.mktemp("export") / method
        return Case(source(family), tokeneng.export(source(family), method, folder, settings=tiny.METHODS[method]))

    return make


@pytest.fixture(params=PAIRS, ids="+".join)
def case(request, make_case):
    """The matrix: every method on every family."""
    return make_case(*request.param)


@pytest.fixture(params=tiny.METHODS)
def llava_case(request, make_case):
    """Every method, for behaviour in which the family plays no part."""
    return make_case("llava", request.param)


@pytest.fixture
def data():
    if "TOKENENG_DATA" not in os.environ:
        pytest.skip("TOKENENG_DATA does not name the folder of benchmark files and photographs")
    return Path(os.environ["TOKENENG_DATA"])
