"""`eval`, `tune`, their statistics, and the lmms-eval plug-in."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from support import assert_refused, cli, python
from tiny import TINY_LLAVA, photo

import tokeneng
from tokeneng.cards import catalog
from tokeneng.evaluation.benchmarks import open_benchmark
from tokeneng.evaluation.benchmarks.base import Item
from tokeneng.evaluation.benchmarks.pope import YesNo
from tokeneng.evaluation.chart import chart_svg, find_series
from tokeneng.evaluation.generating import Answerer
from tokeneng.evaluation.image_folder import ImageFolder
from tokeneng.evaluation.statistics import Baseline
from tokeneng.evaluation.trials import judge
from tokeneng.inference import engine
from tokeneng.modeling.chat import chat_text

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
    assert len(path.read_text().splitlines()) == len(whole) // 2
    photo(99).save("images/P0.png")
    tokeneng.eval("custom", folder, truth="questions.csv", **study)
    assert len(path.read_text().splitlines()) == len(whole) // 2 + 2


@pytest.mark.parametrize("launcher", ["accelerate", "mpirun"])
def test_two_processes_equal_one(make_case, study, launcher):
    folder = make_case("llava", "seeme").folder
    one = tokeneng.eval("custom", folder, truth="questions.csv", **study)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = "accelerate.commands.launch --multi_gpu --num_processes 2"
    launch += f" --main_process_ip 127.0.0.1 --main_process_port {port}"
    options = "--images images --truth questions.csv --max-new-tokens 4 --dtype float32 --device cpu -o two --json"
    command = ["-m", "tokeneng", "eval", "custom", folder, *options.split()]
    starts = [(["-m", *launch.split(), *command], {})]
    if launcher == "mpirun":
        shared = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_SIZE": "2", "MASTER_PORT": str(port)}
        starts = [(command, shared | {"OMPI_COMM_WORLD_RANK": rank}) for rank in "01"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    running = [subprocess.Popen([sys.executable, *c], stdout=subprocess.PIPE, env=environment | e) for c, e in starts]
    printed = "".join(process.communicate()[0].decode() for process in running)
    assert items_of(json.loads(printed[printed.index("{") :])) == items_of(one)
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


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("CATS\\001.JPG", "cats/001.jpg"),
        ("/home/someone/photos/cats/001.jpg", "cats/001.jpg"),
        ("1", "cats/001.jpg"),
        ("color/7.jpg", "color/images/7.jpg"),
        ("elsewhere/loose.jpg", "loose.jpg"),
        ("dogs/001.jpg", None),
        ("birds/001.jpg", None),
        ("dogs/loose.jpg", None),
        ("001.png", None),
    ],
)
def test_no_image_stands_in_for_another(tmp_path, name, expected):
    for file in ("cats/001.jpg", "dogs/002.jpg", "color/images/7.jpg", "loose.jpg"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    assert ImageFolder(tmp_path).find(name) == (expected and tmp_path / expected)
    with pytest.raises(ValueError, match="both lead to"):
        ImageFolder(tmp_path).locate(["a/loose.jpg", "b/loose.jpg"], once=False)


def test_a_run_outlives_bad_files_and_reveals_no_paths(make_case, study, tmp_path):
    os.truncate("images/P1.png", 200)
    Path("objects.json").write_text(json.dumps({str(tmp_path / f"images/P{n}.png"): ["cat"] for n in range(3)}))
    twins = [shutil.copytree(make_case("llava", m).folder, tmp_path / m / "export") for m in ("paint", "pai")]
    options = ["--images", tmp_path / "images", "--truth", "objects.json", "--max-new-tokens", 2]
    result = cli("eval", "custom", *twins, twins[0], *options)
    assert "Left out as unreadable: P1.png" in result.stdout and "paint: 2 of 2 after" in result.stderr
    assert "\r" not in result.stderr
    found = json.loads(next(Path("tokeneng-results").glob("custom*.json")).read_text())
    assert [(run["name"], run["scores"]["answered"]) for run in found["runs"]] == [
        (name, 2) for name in ("base", "paint/export", "pai/export")
    ]
    assert not [path for path in Path("tokeneng-results").rglob("*.*") if str(tmp_path) in path.read_text()]


def test_answers_do_not_outlive_their_weights(study):
    folder = tokeneng.export(TINY_LLAVA, "pai", "out")
    tokeneng.eval("custom", folder, truth="objects.json", limit=1, **study)
    shard = max(folder.glob("*.safetensors"))
    before = shard.stat()
    with shard.open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"\0\0")
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    tokeneng.eval("custom", folder, truth="objects.json", limit=1, **study)
    assert len(stored()) == 4


def test_cocos_folder_with_two_splits(make_case, study):
    Path("annotations").mkdir()
    for split, name, number in (("train", "other.png", 1), ("val", "P2.png", 2)):
        content = {"images": [{"id": number, "file_name": name}], "categories": [{"id": 1, "name": "cat"}]}
        content["annotations"] = [{"image_id": number, "category_id": 1}]
        Path(f"annotations/instances_{split}2014.json").write_text(json.dumps(content))
    results = tokeneng.eval("chair", make_case("llava", "pai").folder, truth="annotations", **study)
    assert [(item["image"], item["truth"]) for item in items_of(results)] == [("P2.png", ["cat"])]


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


def test_captions_that_read_worse_are_not_better(tmp_path, synonyms):
    (tmp_path / "truth").write_text(json.dumps({str(index): ["cat", "car", "chair"] for index in range(20)}))
    chair = open_benchmark("chair", tmp_path / "truth", synonyms)
    texts = {
        "they repeat more phrases": "The cat has a car with a chair on it with a chair on it.",
        "more of them run into the loop guard": "A cat is on a car chair. " * 2,
        "their perplexity is far higher": "Cat the of car a chair.",
        None: CAPTIONS["honest"].replace("There is a", "A"),
    }

    def surprises(answered):
        return [
            {
                "surprise": 30 if text.startswith("Cat") else 20,
                "scored": 10,
                "captions": 1,
                "guarded": "chair. A" in text,
            }
            for _, text in answered
        ]

    baseline = Baseline(chair, [(item, "A cat. A car. A dog.") for item in chair.items], surprises)
    assert baseline.scores["perplexity"] == pytest.approx(np.exp(2))
    for fault, text in texts.items():
        found = baseline.compare([(item, text) for item in chair.items])
        assert (found["degraded"], found["verdict"]) == (fault, "worse" if fault else "better")
        assert bool(judge({"chair": found})["rejected"]) == bool(fault)


def test_a_loop_that_the_self_check_cut_still_counts(make_case, study, monkeypatch):
    record = {"answer": "A cat.", "untrimmed": "A cat. A dog is here. A dog is here. A dog is here.", "odds": {}}
    monkeypatch.setattr(Answerer, "generate", lambda self, batch, *_: [record] * len(batch))
    results = tokeneng.eval("custom", make_case("llava", "pai+check").folder, truth="objects.json", limit=2, **study)
    assert results["runs"][1]["scores"]["repeating"] == 100


def test_perplexity_is_the_stock_models_and_each_image_is_encoded_once(make_case, study, monkeypatch):
    encoded, load = [], engine.load

    def counting(*args, **options):
        model, processor = load(*args, **options)
        model.model.vision_tower.get_input_embeddings().register_forward_hook(lambda *_: encoded.append(1))
        return model, processor

    monkeypatch.setattr(engine, "load", counting)
    cases = [make_case("llava", method) for method in ("seeme", "vcd", "paint")]
    results = tokeneng.eval("custom", [case.folder for case in cases], truth="objects.json", limit=3, **study)
    assert len(encoded) == 2 * 3  # Each photograph, and VCD's noised copy.
    total = count = 0
    for item in items_of(results):
        prompt = chat_text(cases[0].processor, 0, item["prompt"])
        asked, ids = (cases[0].processor.tokenizer.encode(t) for t in (prompt, f"{prompt} {item['answers'][3]}"))
        labels = torch.tensor([[-100] * len(asked) + ids[len(asked) :]])
        total += cases[0].stock(torch.tensor([ids]), labels=labels).loss.item() * (len(ids) - len(asked))
        count += len(ids) - len(asked)
    assert results["runs"][3]["scores"]["perplexity"] == pytest.approx(np.exp(total / count), rel=1e-3)
    assert re.search(
        r"<h1>Invented objects (fell|rose|stayed) .* in 100 captions; ", Path(results["report"]).read_text()
    )


@pytest.mark.parametrize("honest", ["spin", None])
def test_auto_names_the_method_that_helps_or_none(source, study, monkeypatch, honest):
    def generate(self, batch, readings, tokens):
        is_honest = self.loaded[1].current_method().settings.method == honest
        answer = "A cat." if is_honest else "A cat and a dog."
        return [{"answer": answer, "untrimmed": answer, "odds": {"cat": 3.0, "dog": 1.0}}] * len(batch)

    monkeypatch.setattr(Answerer, "generate", generate)
    options = ["--images", "images", "--truth", "objects.json", "--synonyms", study["synonyms"]]
    printed = cli("tune", "--model", source("llava"), "--method", "auto", *options).stdout
    assert all(f"| {method} " in printed for method in (*catalog.METHODS, "paint+check"))
    assert ("--method spin --preset auto-preset.json" if honest else "No method wins") in printed
    assert Path("auto-preset.json").exists() == bool(honest)
    if honest:
        assert tokeneng.export(source("llava"), "spin", "out", preset="auto-preset.json").is_dir()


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
found = simple_evaluate("tokeneng", sys.argv[1], tasks=["ask"], task_manager=manager, batch_size="auto")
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


def test_the_chart_joins_exports_that_differ_only_in_threshold():
    def run(name, recall, **more):
        return {"name": name, "scores": {"recall": recall, "chair_s": recall / 2}, **more}

    checks = [run(f"at {n}", 60 - n, settings={"method": "check", "threshold": n, "share": n}) for n in (1, 9, 5)]
    pair = run("<pair>", 40, settings={"method": "pai+check", "threshold": 1})
    runs = [run("base", 70, curve=[[0, 0], [70, 35]]), *checks, pair, run("other", 50, curve=[[0, 0]]), checks[0]]
    results = {"runs": runs, "recall": "recall", "headline": "chair_s"}
    series = find_series(results)
    assert [len(one.dots) for one in series] == [1, 3, 1, 1, 1]
    assert [recall for recall, _ in series[1].line] == [51, 55, 59]
    assert "<pair>" in [text.text for text in ElementTree.fromstring(chart_svg(results)).iter("text")]
