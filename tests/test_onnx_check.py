"""The self-check on ONNX graphs, and exports that hold nothing else."""

import json
import shutil
from pathlib import Path

import pytest
from support import Case, assert_refused, cli, python
from test_captioning import rows_of
from test_check import DESCRIBE, NAMES, TEXT, write
from test_serving import waiting
from tiny import HAS_NEWER, METHODS, photo
from transformers import AutoModelForImageTextToText

import tokeneng
from tokeneng.cards import catalog
from tokeneng.inference.answering import open_runner
from tokeneng.inference.captioners import script
from tokeneng.inference.serving.onnx_worker import OnnxWorker
from tokeneng.modeling.chat import encode_chat

PAIRS = [("idefics3", "paint+check"), ("llava", "seeme+check"), *[("qwen2_5_vl", "check")] * HAS_NEWER]


@pytest.mark.parametrize(("family", "method"), PAIRS)
def test_reviews_equal_pytorchs(source, tmp_path, family, method):
    settings = METHODS.get(catalog.first_method(method), {}) | {"page_threshold": 100, "count_weight": 0.5}
    case = Case(source(family), tokeneng.export(source(family), method, tmp_path, settings=settings, format="onnx"))
    runner = open_runner(case.folder)
    dictated = script(runner, TEXT, [2])
    for images in ([photo(0)], [photo(1, 30, 90), photo(2, 100, 36)]):
        inputs = encode_chat(case.processor, images, DESCRIBE)
        case.model.config.mitigation = {"threshold": 100}
        odds = sorted(thing.odds for thing in write(case, inputs=inputs)[1].reviews[0].things)
        case.model.config.mitigation = {"threshold": (odds[1] + odds[2]) / 2}
        runner.facts["mitigation"] = case.model.config.mitigation
        _, output = write(case, inputs=inputs)
        (expected,) = output.reviews
        *_, draft = runner.write(runner.encode(images, DESCRIBE), len(dictated), dictated=dictated)
        found = runner.review(draft)
        assert found.text == expected.text and sum(name in found.text for name in NAMES) == 2
        assert [t.odds for t in found.things] == pytest.approx([t.odds for t in expected.things], abs=1e-3)
        assert runner.checked_tokens(draft) == output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        pieces = list(runner.stream(images, DESCRIBE, max_new_tokens=len(dictated), dictated=dictated))
        assert "".join(pieces) == expected.text and len(pieces) > 1
    for prompt, check in (("Tell a story.", None), (DESCRIBE, False)):
        assert runner.generate(images, prompt, max_new_tokens=len(dictated), dictated=dictated, check=check) == TEXT


def test_a_standalone_export(source, tmp_path, monkeypatch, photo_file, hub):
    monkeypatch.chdir(tmp_path)
    origin = shutil.copytree(source("qwen2_5_vl" if HAS_NEWER else "idefics3"), Path("origin"))
    export = ["export", "--model", origin, "--method", "pai+check", "--set", "page_threshold=100", "-o", "alone"]
    assert_refused(cli(*export, "--standalone"), "--format onnx")
    assert cli(*export, "--format", "onnx", "--quantize", "int8", "--standalone").exit_code == 0
    assert not [path for path in Path("alone").iterdir() if path.match("*.safetensors*") or path.match("modeling_*")]
    assert "from_pretrained" not in Path("alone/README.md").read_text()

    assert "int8 graphs' probabilities equal" in tokeneng.verify("alone", source=origin)["checks"]["onnx"]
    assert "NOT COMPARED" in tokeneng.verify("alone")["checks"]["source"]
    weights = bytearray((origin / "model.safetensors").read_bytes())
    weights[-3] ^= 1
    (origin / "model.safetensors").write_bytes(weights)
    assert_refused(cli("verify", "alone", "--source", origin), "other weights")
    shutil.rmtree(origin)

    answer = tokeneng.run("alone", photo_file, DESCRIBE, max_new_tokens=6)
    start = "import runpy; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    arguments = ["alone/run_onnx.py", "--image", photo_file, "--max-new-tokens", 6]
    assert python(start, *arguments, blocked=["torch", "tokeneng", "onnx"]) == answer.text + "\n"
    Path("list.txt").write_text("photo.png")
    tokeneng.caption("alone", "list.txt", "rows.jsonl", prompt=DESCRIBE, max_new_tokens=6)
    assert [row["text"] for row in rows_of("rows.jsonl")] == [answer.text]
    Path("given.csv").write_text(f"image,caption\nphoto.png,{TEXT}")
    tokeneng.check("alone", ".", "given.csv", "checked.jsonl")
    assert [thing["name"] for thing in rows_of("checked.jsonl")[0]["things"]] == NAMES
    worker = OnnxWorker(Path("alone"), None, None)
    batch, pieces = zip(*(waiting(worker, max_tokens=6, stream=way, logprobs=True) for way in (0, 1)), strict=True)
    worker.run(batch)
    assert ["".join(piece.text for piece in own) for own in pieces] == [answer.text] * 2
    assert len(pieces[0][0].logprobs) == 6

    assert hub.cli("push", "alone", "me/alone").exit_code == 0
    pushed = hub.cli("run", "me/alone", "--trust-remote-code", "--image", photo_file, "--max-new-tokens", 6, "--json")
    assert json.loads(pushed.stdout)["text"] == answer.text
    assert_refused(cli("run", "alone", "--runtime", "torch"), "without --standalone")
    assert_refused(cli("export", "--model", "alone", "-o", "again"), "is standalone")
    with pytest.raises(ValueError, match="model type"):
        AutoModelForImageTextToText.from_pretrained("alone", trust_remote_code=True)
    Path("alone/weights.data").write_bytes(b"")
    assert_refused(cli("run", "alone"), "weights.data is truncated")
