"""`eval`, `tune`, their statistics, and the lmms-eval plug-in."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_refused, cli, python
from tiny import photo

import tokeneng
from tokeneng.evaluation.benchmarks import open_benchmark
from tokeneng.evaluation.benchmarks.base import Item
from tokeneng.evaluation.benchmarks.pope import YesNo
from tokeneng.evaluation.generating import Answerer
from tokeneng.evaluation.statistics import Baseline
from tokeneng.evaluation.trials import judge

QUICK = {"max_new_tokens": 4, "dtype": "float32", "batch_size": 3}


@pytest.fixture
def study(tmp_path, synonyms, monkeypatch):
    """Twelve images of different sizes, each with two questions and a list of objects."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for index in range(12):
        photo(index, 24 + 8 * index, 48).save(f"images/P{index}.png")
    rows = [f"p{index}.PNG,{question}" for index in range(12) for question in ("A cat?,yes", "A <b>big dog?,no")]
    Path("questions.csv").write_text("\n".join(["image,question,answer", *rows]))
    Path("objects.json").write_text(
        json.dumps({f"P{index}.png": ["cat", "car"][: 1 + index % 2] for index in range(12)})
    )
    return {"images": "images", "synonyms": synonyms, **QUICK}


def stored(folder="tokeneng-results"):
    return [
        json.loads(line) for path in sorted(Path(folder).glob("answers/*")) for line in path.read_text().splitlines()
    ]


def items_of(results):
    return json.loads(Path(results["results"]).read_text())["items"]


@pytest.mark.parametrize("truth", ["questions.csv", "objects.json"])
def test_answers_equal_separate_runs(make_case, study, truth):
    folders = [make_case("idefics3", method).folder for method in ("seeme", "paint", "vcd")]
    results = tokeneng.eval("custom", folders, truth=truth, limit=4, **study)
    assert [run["name"] for run in results["runs"]] == ["base", "seeme", "paint", "vcd"]
    for item in items_of(results)[:3]:
        image = f"images/P{item['image'][1:-4]}.png"
        alone = [
            tokeneng.run(folder, image, item["prompt"], max_new_tokens=4, dtype="float32", compare=True)
            for folder in folders
        ]
        assert item["answers"] == [alone[0].base.text, *(answer.text for answer in alone)]
    report = Path(results["report"]).read_text()
    assert "data:image/jpeg" in report and "http" not in report and "<b>big" not in report
    assert ("<polyline" in report) == (truth == "objects.json")


def test_resumes_without_repeating_or_losing(make_case, study):
    folder = make_case("llava", "paint").folder
    first = tokeneng.eval("custom", folder, truth="questions.csv", **study)
    whole, path = stored(), next(Path("tokeneng-results/answers").glob("paint*"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 7])  # As a kill leaves it.
    assert tokeneng.eval("custom", folder, truth="questions.csv", **study) == first
    assert len(path.read_text().splitlines()) == len(whole) // 2 + 1
    photo(99).save("images/P0.png")
    tokeneng.eval("custom", folder, truth="questions.csv", **study)
    assert len(path.read_text().splitlines()) == len(whole) // 2 + 3


def test_two_processes_equal_one(make_case, study):
    folder = make_case("llava", "seeme").folder
    one = tokeneng.eval("custom", folder, truth="questions.csv", **study)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = "accelerate.commands.launch --multi_gpu --num_processes 2"
    launch += f" --main_process_ip 127.0.0.1 --main_process_port {port}"
    options = "--images images --truth questions.csv --max-new-tokens 4 --dtype float32 --device cpu -o two --json"
    command = [sys.executable, "-m", *launch.split(), "-m", "tokeneng", "eval", "custom", folder, *options.split()]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert result.returncode == 0, result.stderr
    assert items_of(json.loads(result.stdout[result.stdout.index("{") :])) == items_of(one)
    assert len(stored("two")) == 48 and len(list(Path("two/answers").iterdir())) == 4


def test_mme_and_amber_and_the_card(make_case, study):
    folder = shutil.copytree(make_case("llava", "pai").folder, "copy")
    Path("color.txt").write_text("P0.png\tRed?\tYes\nP0.png\tBlue?\tNo\n")
    notes = [
        {"id": 1, "type": "generative", "truth": ["cat"], "hallu": []},
        {"id": 2, "type": "relation", "truth": "no"},
    ]
    files = {
        "annotations": notes,
        "relation": {"cat": []},
        "query": [{"id": n, "image": "P1.png", "query": f"{n}?"} for n in (1, 2)],
    }
    for name, content in files.items():
        Path(f"{name}.json").write_text(json.dumps(content))
    Path("safe_words.txt").write_text("")
    for benchmark, truth in [("mme", "color.txt"), ("amber", ["annotations.json", "query.json"]), ("mme", "color.txt")]:
        run = tokeneng.eval(benchmark, folder, truth=truth, write_card=True, **study)["runs"][1]
        assert (run["scores"]["answered"], run["verdict"]) == (2, "cannot tell")
    card = Path("copy/README.md").read_text()
    assert card.count("| this checkpoint") == 2 and "unmeasured" not in card and tokeneng.verify(folder)["ok"]
    Path("images/P0.png").unlink()
    assert_refused(cli("eval", "mme", folder, "--images", "images", "--truth", "color.txt"), "lacks 1", "P0.png")


def test_intervals_and_verdicts():
    rng, items = np.random.default_rng(0), [Item(str(index), "?", "yes") for index in range(400)]
    base, better = rng.random(400) < 0.6, rng.random(400) < 0.8

    def answered(right):
        return [(item, "Yes" if flag else "No") for item, flag in zip(items, right, strict=True)]

    baseline, gaps = Baseline(YesNo(items), answered(base)), 100.0 * better - 100.0 * base
    found, margin = baseline.compare(answered(better)), 1.96 * gaps.std() / 20
    assert list(found["changes"]["accuracy"].values()) == pytest.approx(
        gaps.mean() + np.array([0, -margin, margin]), abs=0.6
    )
    verdicts = [baseline.compare(answered(right))["verdict"] for right in (better, base, base & better)]
    assert verdicts == ["better", "cannot tell", "worse"]


CAPTIONS = {
    "base": "There is a cat. There is a car. There is a dog.",
    "shorter": "There is a cat.",
    "honest": "There is a cat. There is a car. There is a chair.",
    "looping": "There is a cat, a car and a chair. " * 3,
}


def test_saying_less_and_looping_win_nothing(tmp_path, synonyms):
    (tmp_path / "truth").write_text(json.dumps({str(index): ["cat", "car", "chair"] for index in range(20)}))
    chair = open_benchmark("chair", tmp_path / "truth", synonyms)
    texts = {name: [(item, text) for item in chair.items] for name, text in CAPTIONS.items()}
    baseline = Baseline(chair, texts["base"])
    found = {name: baseline.compare(answered) for name, answered in texts.items()}
    assert np.round(baseline.curve()).tolist() == [[0, 0], [33, 0], [67, 0], [67, 100]]
    assert [result["verdict"] for result in found.values()] == ["cannot tell", "cannot tell", "better", "worse"]
    rejections = [judge({"chair": result})["rejected"] for result in found.values()]
    assert rejections == [None, "it wins only by saying less", None, "it loops"]


def test_tune_finds_the_setting_that_helps(source, study, monkeypatch):
    asked = []

    def generate(self, batch, readings, tokens):
        """A model that invents a dog, unless its `alpha` is 0.2."""
        settings = self.loaded[1].current_method().settings
        asked.extend((getattr(settings, "alpha", None), image) for image, _ in batch)
        return [{"answer": "A cat." if getattr(settings, "alpha", None) == 0.2 else "A cat and a dog."}] * len(batch)

    monkeypatch.setattr(Answerer, "generate", generate)
    result = tokeneng.tune(source("llava"), "pai", truth="objects.json", **study)
    assert result["beats_base"] and result["images"] == {"tuning": 8, "held_out": 4} and not result["untried"]
    assert len({image for alpha, image in asked if alpha == 0.5}) == 8  # Only the winner meets the held-out images.
    folder = tokeneng.export(source("llava"), "pai", "out", preset=result["preset"])
    assert json.loads((folder / "config.json").read_text())["mitigation"]["alpha"] == 0.2
    assert_refused(
        cli("export", "--model", source("llava"), "--method", "seeme", "--preset", result["preset"]), "preset for pai"
    )


def test_tune_says_when_nothing_helps(source, study):
    command = [
        "tune",
        "--model",
        source("llava"),
        "--method",
        "fastv",
        "--images",
        "images",
        "--truth",
        "questions.csv",
    ]
    assert_refused(cli(*command, "--budget", 1e-6), "time budget")
    assert "Nothing beat the base model" in cli(*command, "--limit", 4).output
    assert_refused(cli(*command), "already exists")


LMMS_TASK = """
task: ask
dataset_path: json
dataset_kwargs: {data_files: {test: docs.jsonl}}
test_split: test
doc_to_visual: !function visuals.visuals
doc_to_text: question
doc_to_target: answer
output_type: generate_until
generation_kwargs: {max_new_tokens: 4}
process_results: !function visuals.judge
metric_list: [{metric: right, aggregation: mean, higher_is_better: true}]
"""
LMMS_FUNCTIONS = """
from PIL import Image
def visuals(doc): return [Image.open(f"images/{doc['image']}.png")]
def judge(doc, results): return {"right": results[0] == doc["answer"]}
"""
LMMS_RUN = """
import json
from lmms_eval.evaluator import simple_evaluate
from lmms_eval.tasks import TaskManager
manager = TaskManager(include_path="tasks", include_defaults=False, model_name="tokeneng")
found = simple_evaluate("tokeneng", sys.argv[1], tasks=["ask"], task_manager=manager, batch_size=2)
print("\\n" + json.dumps({task: [row["filtered_resps"] for row in rows] for task, rows in found["samples"].items()}))
"""


def test_lmms_eval(make_case, study):
    pytest.importorskip("lmms_eval")
    folder, docs = make_case("llava", "seeme").folder, [("P0", "A cat?"), ("P0", "A big dog?"), ("P1", "A cat?")]
    Path("docs.jsonl").write_text("\n".join(json.dumps({"image": i, "question": q, "answer": "w0"}) for i, q in docs))
    Path("tasks").mkdir()
    Path("tasks/visuals.py").write_text(LMMS_FUNCTIONS)
    Path("tasks/ask.yaml").write_text(LMMS_TASK)
    printed = python(
        LMMS_RUN, f"pretrained={folder},dtype=float32", HF_HUB_OFFLINE="1", HF_HOME=str(Path("home").resolve())
    )
    found = json.loads(printed.splitlines()[-1])
    alone = [
        tokeneng.run(folder, f"images/{image}.png", question, max_new_tokens=4, dtype="float32")
        for image, question in docs
    ]
    assert np.ravel(found["ask"]).tolist() == [answer.text for answer in alone]
