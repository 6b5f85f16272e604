"""What an export holds, and what happens when it goes wrong."""

import ast
import errno
import inspect
import json
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from huggingface_hub import ModelCard
from support import assert_refused, cli, python
from tiny import TINY_LLAVA, edit_json

import tokeneng
from tokeneng.cards import catalog
from tokeneng.cards.presets import choose_settings
from tokeneng.exporter.architecture import recognise
from tokeneng.exporter.bundle import modeling_source, shipped_code

SHARD, INDEX = "model-00002-of-00003.safetensors", "model.safetensors.index.json"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def export(source, output, *options, method="paint"):
    return cli("export", "--model", source, "--method", method, "--output", output, *options)


def test_weights_are_copied_and_exports_repeat(llava_copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("export", "--model", llava_copy, "--method", "PAINT", "--set", "alpha=0.25").exit_code == 0
    first = contents(tmp_path / "source-paint")
    assert first[SHARD] == (llava_copy / SHARD).read_bytes() and (llava_copy / SHARD).stat().st_nlink == 1
    config = json.loads(first["config.json"])
    assert (config["model_type"], config["mitigation"]["alpha"], config["mitigation"]["beta"]) == (
        "paint_llava",
        0.25,
        0.4,
    )
    assert contents(tokeneng.export(llava_copy, "paint", settings={"alpha": 0.25}, force=True)) == first


def test_link_reads_headers_only(llava_copy, tmp_path):
    folder = tokeneng.export(llava_copy, "seeme", tmp_path / "out", link=True)
    entry = json.loads((folder / "tokeneng_manifest.json").read_text())["files"][SHARD]
    assert (folder / SHARD).samefile(llava_copy / SHARD) and "header_sha256" in entry and "sha256" not in entry
    assert "by size and header only" in tokeneng.verify(folder)["checks"]["files"]


def test_export_and_list_import_neither_torch_nor_transformers(tmp_path):
    code = (
        "import tokeneng; tokeneng.export(sys.argv[1], 'paint', sys.argv[2]); print(list(tokeneng.list()['methods']))"
    )
    assert "seeme" in python(code, TINY_LLAVA, tmp_path / "out", blocked=["torch", "transformers"])
    assert all(word in cli("list").output for word in ("llava-1.5-7b", "smolvlm-500m", "pool_originals", "torch,onnx"))


@pytest.mark.parametrize("family", catalog.FAMILIES)
@pytest.mark.parametrize("method", [*catalog.METHODS, "paint+check", "seeme+check"])
def test_modeling_file_stands_alone(method, family):
    text = modeling_source(method, family)
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    roots = {(getattr(node, "module", None) or node.names[0].name).split(".")[0] for node in nodes}
    assert roots - sys.stdlib_module_names == {"torch", "transformers"}
    for number, title in re.findall(r"^ +(\d+)  (.+)$", ast.get_docstring(ast.parse(text), clean=False), re.M):
        assert text.splitlines()[int(number) - 1] == f"# ==== {title}"
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--target-version=py311", "--select=F821,F401", "-"]
    for code in shipped_code(method, family).values():  # Whoever loads an export may have an older Python.
        assert subprocess.run(lint, input=code, text=True).returncode == 0


def test_every_method_and_family_is_in_the_matrix():
    assert {*tiny.METHODS, "check"} == set(catalog.METHODS)
    apart = "instructblip"  # It takes exactly one image in each row, so it has a file of tests of its own.
    assert {apart, *(config["model_type"] for config in tiny.FAMILIES.values())} == set(catalog.FAMILIES)


@pytest.mark.parametrize(
    ("text", "preset", "expected"),
    [
        ({}, None, (14, 0.05)),
        ({"num_hidden_layers": 40}, None, (24, 0.25)),
        ({"num_hidden_layers": 40}, "paper", (18, 0.05)),
    ],
)
def test_defaults_follow_the_models_sizes(text, preset, expected):
    found = recognise({"model_type": "llava", "text_config": text}, "a fine-tune")
    settings = choose_settings("seeme", found.known, found.depth, preset, {})
    assert (settings.layer, settings.ratio) == expected


def test_card_and_its_snippet(llava_copy, tmp_path):
    (llava_copy / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: other\r\nlicense_name: '<b>mine'\r\n---\r\n")
    (llava_copy / "NOTICE").write_text("a notice")
    folder = tokeneng.export(llava_copy.rename(tmp_path / "<script>[x](y)"), "seeme", tmp_path / 'it\'s ``` "out"')
    card = ModelCard.load(folder / "README.md")
    assert (card.data.license, card.data.pipeline_tag) == ("other", "image-text-to-text") and (
        folder / "NOTICE"
    ).exists()
    assert all(text in card.text for text in ("unmeasured", "tokeneng tune", "2607.04163", "| `layer` | 4 |", "NOTICE"))
    assert not re.search(r"<script|<b>|\[x\]", card.text)
    tiny.photo(0).save(tmp_path / "photo.jpg")
    printed = python(re.search(r"```python\n(.*?)```", card.text, re.S)[1], blocked=["tokeneng"], cwd=tmp_path)
    assert printed.strip() == tokeneng.run(folder, tmp_path / "photo.jpg", max_new_tokens=64, dtype="float16").text


def test_old_sources_are_completed_and_their_code_is_left_behind(llava_copy, tmp_path):
    (llava_copy / "processor_config.json").unlink()
    (llava_copy / "own.py").write_text("raise SystemExit")
    for name in ("config.json", "tokenizer_config.json"):
        edit_json(llava_copy / name, auto_map={"AutoTokenizer": ["own.X", None]}, _name_or_path="/home/someone/model")
    folder = tokeneng.export(llava_copy, "pai", tmp_path / "out")
    assert not [name for name, content in contents(folder).items() if b"own.X" in content or b"/home/" in content]
    assert tokeneng.verify(folder)["ok"] and not (folder / "own.py").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--model", "lava-1.5-7b"], "Did you mean 'llava-1.5-7b'"),
        (["--method", "seme"], "Did you mean 'seeme'"),
        (["--set", "alfa=1"], "Did you mean 'alpha'"),
        (["--preset", "papr"], "Did you mean 'paper'"),
        (["--set", "alpha"], "KEY=VALUE"),
        *[(["--set", f"alpha={bad}"], "finite number") for bad in ("NaN", "-1", "1e999", "true", '"1"', "null")],
        (["--set", "gamma=0.9"], "at least 1"),
        (["--set", "ratio=1.5"], "from 0 to 1"),
        (["--set", "end_layer=9"], "at most 8"),
        (["--set", "start_layer=8"], "below the end layer"),
        (["--set", "start_layer=1.5"], "whole number"),
        (["--set", "summary_layer=4"], "vision tower"),
        (["--method", "seeme", "--set", "layer=0"], "at least 1"),
        (["--method", "dola", "--set", "layers=[0, 8]"], "at most 7"),
        (["--public"], "--push-to-hub"),
    ],
)
def test_bad_options(tmp_path, options, words):
    assert_refused(export(TINY_LLAVA, tmp_path / "out", *options), words)
    assert not list(tmp_path.iterdir())


DAMAGE = {
    "unsupported architecture": lambda f: edit_json(f / "config.json", model_type="gpt2"),
    "unsupported decoder": lambda f: edit_json(f / "config.json", text_config={"model_type": "gemma"}),
    "is missing from source": lambda f: (f / SHARD).unlink(),
    "truncated or damaged": lambda f: os.truncate(f / SHARD, 200_000),
    "git lfs pull": lambda f: (f / SHARD).write_text("version https://git-lfs.github.com/spec/v1"),
    "outside its folder": lambda f: edit_json(f / INDEX, weight_map={"x": f"../source/{SHARD}"}),
    "The weight x is missing": lambda f: edit_json(f / INDEX, weight_map={"x": SHARD}),
    "not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "PEFT adapter": lambda f: (f / "adapter_config.json").write_text("{}"),
    "stop_on_repeat=false": lambda f: (f / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_bad_sources(llava_copy, tmp_path, words):
    DAMAGE[words](llava_copy)
    assert_refused(export(llava_copy, tmp_path / "new" / "out"), words)
    assert list(tmp_path.iterdir()) == [llava_copy]


def test_outputs_that_are_protected(llava_copy, tmp_path):
    folder, mine = tokeneng.export(llava_copy, "pai", tmp_path / "out"), tmp_path / "mine"
    mine.mkdir()
    (mine / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    assert_refused(export(llava_copy, folder), "already exists", "--force")
    assert_refused(export(llava_copy, mine, "--force"), "not a tokeneng export")
    for output in (llava_copy, llava_copy / "inside", tmp_path):
        assert_refused(export(llava_copy, output, "--force"), "is the source")
    assert contents(tmp_path) == before


def test_force_keeps_what_the_owner_added(tmp_path):
    folder = tokeneng.export(TINY_LLAVA, "pai", tmp_path / "out")
    (folder / "notes.txt").write_text("my notes")
    (folder / "README.md").write_text("my card")
    (folder / "generation_config.json").write_text("my options")
    after = contents(tokeneng.export(TINY_LLAVA, "seeme", folder, force=True))
    assert {b"my notes", b"my card", b"my options"} <= set(after.values()) and "modeling_pai_llava.py" not in after


def test_full_disk(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.copy_file_range", full, raising=False)  # Some builds of Python lack it.
    monkeypatch.setattr("tokeneng.plumbing.transfer.shutil", type("Full", (), {"copyfile": full}))
    assert_refused(export(TINY_LLAVA, tmp_path / "out"), "disk is full")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_export(llava_copy, tmp_path, how):
    folder = tokeneng.export(llava_copy, "pai", tmp_path / "out")
    before = contents(llava_copy), contents(folder)
    code = f"""
import os, signal, tokeneng.cli
from tokeneng.plumbing import transfer
signal.signal(signal.SIGINT, signal.default_int_handler)
copy = transfer.copy_file
def interrupt(source, target, advance):
    transfer.copy_file = copy
    target.write_bytes(b"a beginning")
    os.kill(os.getpid(), {int(how)})
    return copy(source, target, advance)
transfer.copy_file = interrupt
tokeneng.cli.main()"""
    arguments = ["export", "--model", llava_copy, "--method", "paint", "-o", folder, "--force"]
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert result.returncode and "Traceback" not in result.stderr
    assert (contents(llava_copy), contents(folder)) == before
    assert cli(*arguments).exit_code == 0 and sorted(tmp_path.iterdir()) == [folder, llava_copy]


def test_public_functions_can_be_inspected():
    functions = [one for name in tokeneng.__all__ if callable(one := getattr(tokeneng, name))]
    assert len(functions) > 5 and all(" -> " in str(inspect.signature(function)) for function in functions)


def test_todays_code_is_on_record():
    """Run scripts/record_code.py after changing modeling/, so that later releases trust this one's exports."""
    assert runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "record_code.py"))["unrecorded"]() == []
