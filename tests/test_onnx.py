"""ONNX exports against the PyTorch export in the same folder, on prompts and sizes that tracing never saw."""

import functools
import json
import shutil
from collections import Counter

import numpy as np
import onnx
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from support import ROWS, Case, assert_close, assert_refused, cli, follow, python, scores

import tokeneng
from tokeneng.inference.answering import open_runner
from tokeneng.modeling.runner.runner import CACHE_ROOM
from tokeneng.modeling.runner.sampling import choose_token

PAIRS = [("llava", "paint"), ("llava", "seeme"), ("llava-siglip-qwen2", "pai"), ("idefics3", "paint")]
PAIRS += [("smolvlm", "paint")]
QWEN = [("qwen2_5_vl", "paint"), ("qwen2_5_vl", "seeme")] * tiny.HAS_NEWER
PAIRS += [("idefics3", "seeme"), ("llava_next", "paint"), ("llava_next", "seeme"), ("llava-mistral-window", "pai")]
OPS = {"paint": {"PaintPrepare", "PaintAttention", "Guidance"}, "pai": {"PaiPrepare", "PaiAttention", "Guidance"}}
OPS["seeme"] = {"SeeMePrepare", "SeeMeSelect", "SeeMeRefine"}


@pytest.fixture(scope="module")
def exported(source, tmp_path_factory):
    @functools.cache
    def export(family, method, settings=(), **options):
        folder, settings = tmp_path_factory.mktemp("onnx"), tiny.METHODS[method] | dict(settings)
        tokeneng.export(source(family), method, folder / "first", settings=settings, format="onnx", **options)
        return Case(source(family), (folder / "first").rename(folder / "moved"))

    return export


def assert_same_as_torch(case, rows=ROWS):
    runner = open_runner(case.folder)
    for row in rows:
        output = case.generate(row)
        assert_close(follow(runner, case.encode(row), output.sequences[0, -5:]), scores(output), 1e-3)


@pytest.mark.parametrize(("family", "method"), PAIRS + QWEN)
def test_float32(exported, family, method):
    case = exported(family, method)
    assert_same_as_torch(case, ROWS[:2] if "window" in family else ROWS)
    functions, own = set(), {"PaintSaliency"} if (family, method) in QWEN[:1] else set()
    for path in case.folder.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        functions |= {(f.domain, f.name) for f in onnx.load(path, load_external_data=False).functions}
        assert b"site-packages" not in path.read_bytes() and b"tokeneng/modeling" not in path.read_bytes()
    assert functions == {("ai.tokeneng", name) for name in OPS[method] | own}


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("paint", {"gamma": 1, "boost_first_token": True, "summary_ratio": 0.2, "summary_layer": 0, "ratio": 0}),
        ("seeme", {"select": 0}),
        ("seeme", {"select": 999, "neighbors": 99, "pool_originals": False, "ratio": 0}),
    ],
)
def test_edge_settings(exported, method, settings):
    assert_same_as_torch(exported("llava", method, tuple(settings.items())))


@pytest.mark.parametrize(("family", "method"), PAIRS[:2])
def test_the_cache_grows_with_the_answer(exported, family, method):
    """Memory for a billion tokens is not to be had, and so must not be asked for."""
    case, count = exported(family, method), 2 * CACHE_ROOM + 3
    guard = {"stop_on_repeat": False} if method == "paint" else {}
    output = case.generate(max_new_tokens=count, **guard)
    found = follow(open_runner(case.folder), case.encode(ROWS[0]), output.sequences[0, -count:], limit=10**9)
    assert_close(found, scores(output), 1e-3)


def test_official_scores(tmp_path):
    folder = tokeneng.export(tiny.TINY_LLAVA, "paint", tmp_path / "out", format="onnx")
    official, inputs = (load_file(tiny.REFERENCE / f"{name}.safetensors") for name in ("paint_pai", "inputs"))
    assert_close(follow(open_runner(folder), inputs, official["paint.tokens"]), official["paint.guided_scores"], 1e-3)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("pai", {"quantize": "int8"}),
        ("seeme", {"quantize": "int8"}),
        ("pai", {"dtype": "float16"}),
        ("seeme", {"dtype": "float16"}),
    ],
)
def test_lower_precision(exported, method, options):
    case = exported("llava", method, (("gamma", 1),) if method == "pai" else (), **options)
    output = case.generate()
    found = follow(open_runner(case.folder), case.encode(ROWS[0]), output.sequences[0, -5:]).log_softmax(-1)
    assert 0 < torch.nn.functional.kl_div(found, scores(output).softmax(-1), reduction="batchmean") < 0.01
    assert options.get("quantize", "float16") in tokeneng.verify(case.folder)["checks"]["onnx"]


def test_runner_needs_neither_torch_nor_tokeneng(exported, photo_file):
    for folder in (exported(*PAIRS[index]).folder for index in (0, 4, 5)):
        expected = tokeneng.run(folder, [photo_file] * 2, "what?", max_new_tokens=6, dtype="float32")
        assert tokeneng.run(folder, [photo_file] * 2, "what?", max_new_tokens=6, runtime="onnx") == expected
        script = "import runpy; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
        arguments = ["--image", photo_file, photo_file, "--prompt", "what?", "--max-new-tokens", 6]
        printed = python(script, folder / "run_onnx.py", *arguments, blocked=["torch", "tokeneng", "onnx"])
        assert printed == expected.text + "\n"


def test_the_sources_generation_config(exported, tmp_path, photo_file):
    folder = shutil.copytree(exported(*PAIRS[0]).folder, tmp_path / "copy")

    def answers(**generation):
        (folder / "generation_config.json").write_text(
            json.dumps({"eos_token_id": 2, "pad_token_id": 321} | generation)
        )
        options = {"max_new_tokens": 12, "stop_on_repeat": False}
        found = tokeneng.run(folder, photo_file, dtype="float32", **options)
        assert tokeneng.run(folder, photo_file, runtime="onnx", **options) == found, generation
        return found.token_ids

    plain = answers()
    for generation in [
        {"repetition_penalty": 1.8},
        {"no_repeat_ngram_size": 1, "num_beams": 2, "num_return_sequences": 2},
        {"bad_words_ids": [plain[2:4]], "sequence_bias": [[plain[:2], -0.01], [plain[6:7], 0.3]]},
        {"suppress_tokens": plain[3:4], "begin_suppress_tokens": plain[:1]},
        {"eos_token_id": [2, plain[1]], "min_new_tokens": 4, "forced_eos_token_id": 2},
        {"eos_token_id": [token for token in range(384) if token != 5], "min_new_tokens": 2},
    ]:
        assert answers(**generation) != plain
    folder = shutil.copytree(exported(*PAIRS[1]).folder, tmp_path / "without guidance")
    said = exported(*PAIRS[1]).processor.tokenizer.convert_tokens_to_ids([f"<0x{byte:X}>" for byte in b"HALT!"])
    chain = [[said[: count + 1], 1e3 * (count + 1)] for count in range(len(said))]
    assert answers(sequence_bias=chain, stop_strings="ALT") == said[:4]
    tiny.edit_json(folder / "generation_config.json", min_p=0.1)
    assert_refused(cli("run", folder, "--runtime", "onnx"), "min_p")
    assert_refused(cli("export", "--model", folder, "-o", tmp_path / "again"), "min_p")


def test_sampling_follows_the_distribution():
    generator, logits = np.random.default_rng(0), 2 * np.log([0.1, 0.5, 0.15, 0.25])
    counts = Counter(choose_token(np.append(logits, -np.inf), 2.0, 0.8, generator) for _ in range(4000))
    assert [counts[token] / 4000 for token in range(5)] == pytest.approx(
        [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9, 0], abs=0.02
    )


def test_streaming_and_the_loop_guard(exported):
    runner, sentence = open_runner(exported(*PAIRS[0]).folder), "a cat is on it. "
    forced = runner.processor.tokenizer(sentence * 4, add_special_tokens=False)["input_ids"]
    runner.scores = lambda *_: (np.eye(384)[token] for token in forced)
    pieces = list(runner.stream([tiny.photo(0)], "what?"))
    assert len(pieces) > 10 and "".join(pieces) == (sentence * 2).strip()
    assert runner.generate([tiny.photo(0)], "what?", stop_on_repeat=False) == (sentence * 4).strip()


def test_changed_weights_are_noticed(exported, tmp_path, photo_file):
    folder = shutil.copytree(exported(*PAIRS[0]).folder, tmp_path / "copy")
    assert "onnx" in tokeneng.verify(folder)["checks"]
    save_file(
        load_file(folder / "model.safetensors"), tmp_path / "resaved", {"format": "pt", "note": "moves the offsets"}
    )
    (tmp_path / "resaved").replace(folder / "model.safetensors")
    assert_refused(cli("verify", folder), "model.safetensors")
    assert_refused(cli("run", folder, "--image", photo_file, "--runtime", "onnx"), "rewritten after")


def test_refusals(exported, make_case, source, tmp_path):
    onnx_run = ("run", exported(*PAIRS[0]).folder, "--runtime", "onnx")
    assert_refused(cli(*onnx_run, "--device", "cuda"), "CUDA")
    assert_refused(cli(*onnx_run, "--compare"), "--runtime torch")
    assert_refused(cli("run", make_case("llava", "paint").folder, "--runtime", "onnx"), "--format onnx")
    assert_refused(cli("run", exported(*PAIRS[-1]).folder, "--runtime", "onnx"), "window")
    export = ("export", "--model", source("llava"), "-o", tmp_path / "out", "--method")
    assert_refused(cli(*export, "vcd", "--format", "onnx"), "pai, paint, seeme")
    assert_refused(cli(*export, "paint", "--quantize", "int8"), "--format onnx")


def test_runs_from_the_hubs_cache(exported, hub, photo_file):
    folder = exported("llava", "seeme", (), quantize="int8").folder
    assert hub.cli("push", folder, "me/onnx").exit_code == 0
    options = ("--image", photo_file, "--runtime", "onnx", "--max-new-tokens", 4, "--json")
    result = hub.cli("run", "me/onnx", "--trust-remote-code", *options)
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout) == json.loads(cli("run", folder, *options).stdout)
