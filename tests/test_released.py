"""What users stored with the first release still opens. tests/reference/README.md describes the archive."""

import json
import shutil

import pytest
from tiny import REFERENCE, TINY_LLAVA

import tokeneng
from tokeneng.cards.summary import table
from tokeneng.evaluation.generating import Answerer

QUICK = {"max_new_tokens": 12, "dtype": "float32"}


@pytest.fixture
def released(tmp_path, monkeypatch):
    shutil.unpack_archive(REFERENCE / "version-1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    for folder in (tmp_path / "paint", tmp_path / "seeme"):
        for name in json.loads((folder / "tokeneng_manifest.json").read_text())["files"]:
            if not (folder / name).exists():
                shutil.copy(TINY_LLAVA / name, folder)
    return tmp_path


@pytest.mark.parametrize("method", ["paint", "seeme"])
def test_exports_give_the_same_tokens_with_their_own_code_and_with_todays(released, method):
    expected = json.loads((released / "tokens.json").read_text())[method]
    assert tokeneng.verify(method)["ok"]
    marked = []
    for folder in (released / method, tokeneng.export(released / method, output="again")):
        assert tokeneng.run(folder, "images/0.png", **QUICK).token_ids == expected
        tokeneng.caption(folder, "images", f"{folder.name}.jsonl", prompt="Describe this image.", **QUICK)
        first = json.loads((released / f"{folder.name}.jsonl").read_text().splitlines()[0])
        assert first["text"] == tokeneng.run(folder, "images/0.png", **QUICK).text
        marked.append(tokeneng.inspect(folder, "images/0.png", f"{folder.name}.png", dtype="float32")["marked"])
    assert marked[0] == marked[1] and (released / "again.png").read_bytes() == (released / f"{method}.png").read_bytes()


def test_a_preset(released):
    folder = tokeneng.export(TINY_LLAVA, "pai", "tuned", preset="pai-preset.json")
    stored = json.loads((released / "pai-preset.json").read_text())["settings"]
    assert stored["alpha"] == 0.2
    assert stored.items() <= json.loads((folder / "config.json").read_text())["mitigation"].items()


def test_results_and_their_stored_answers(released, monkeypatch):
    (path,) = released.glob("results/custom-*.json")
    stored = json.loads(path.read_text())
    monkeypatch.setattr(Answerer, "generate", None)
    again = tokeneng.eval("custom", ["paint"], images="images", truth="questions.csv", output="results", **QUICK)
    assert table(again) == table(stored)
    assert json.loads((released / again["results"]).read_text())["items"] == stored["items"]
