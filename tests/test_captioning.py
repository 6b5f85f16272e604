"""`caption` and `check`."""

import csv
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from PIL import Image
from support import assert_refused, cli
from test_check import NAMES, TEXT, stock_odds
from tiny import photo

import tokeneng
from tokeneng.inference.captioners import script
from tokeneng.inference.captioning import PROMPT
from tokeneng.inference.engine import Engine, Request
from tokeneng.inference.packing import attend_by_head
from tokeneng.inference.rows import Row, RowFile
from tokeneng.modeling.photos import open_photo

QUICK = {"max_new_tokens": 6, "dtype": "float32", "batch_size": 3}
GOOD = ["=1+1.png", "B.PNG", 'a, "b" <i>.png', "phone.HEIC", "sub/é.png", "turned.jpg"]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    from pillow_heif import register_heif_opener

    register_heif_opener()
    monkeypatch.chdir(tmp_path)
    Path("photos/sub").mkdir(parents=True)
    for index, name in enumerate(GOOD):
        exif = Image.Exif()
        exif[274] = 6 if name == "turned.jpg" else 1
        photo(index, 24 + 12 * index).save(Path("photos", name), exif=exif)
    Path("photos/broken.jpg").write_bytes(b"no image")
    return Path("photos").absolute()


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if path.endswith(".csv") else map(json.loads, file))


@pytest.mark.parametrize("pair", [("idefics3", "paint+check"), ("llava", "seeme")])
def test_rows_equal_separate_calls(make_case, photos, pair):
    case = make_case(*pair)
    Path("photos/B.txt").write_text("mine")
    result = tokeneng.caption(case.folder, photos, "rows.jsonl", sidecar=True, report=True, **QUICK)
    rows = {row["image"]: row for row in rows_of("rows.jsonl")}
    assert (result["rows"], result["errors"]) == (7, 1)
    assert rows.pop("broken.jpg")["error"].startswith("The image broken.jpg cannot be read")
    assert list(rows) == GOOD and not Path("photos/broken.txt").exists()
    for name, row in rows.items():
        assert [row["text"]] == case.model.ask(case.processor, open_photo(photos / name), [PROMPT], max_new_tokens=6)
        assert (photos / name).with_suffix(".txt").read_bytes().decode() == ("mine" if name == "B.PNG" else row["text"])
    page = Path("rows.html").read_text()
    assert page.count("data:image/jpeg") == 6 and "<i>" not in page


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_a_kill_at_any_byte_loses_and_repeats_nothing(tmp_path, name):
    rows = [Row("=a.png", '- "One",\ntwo é', [{"name": "dog"}], None, True, "'=x"), Row("b.png", error="Bad.")]
    file = RowFile(tmp_path / name)
    with file.locked():
        file.resume({})
        file.append(rows)
        whole = file.path.read_bytes()
        for size in range(len(file.journal.header), len(whole) + 1):
            file.path.write_bytes(whole[:size])
            file.resume({})
            file.append(rows[len(list(file.rows())) :])
            assert file.path.read_bytes() == whole, size
        assert list(file.rows()) == rows


def test_resuming_and_refusing_to_mix(make_case, photos, monkeypatch):
    folder = make_case("llava", "pai").folder
    Path("list.txt").write_bytes("\ufeff".encode() + "".join(f"photos/{name}\r\n\r\n" for name in GOOD).encode())
    tokeneng.caption(folder, "list.txt", "listed.jsonl", **QUICK)
    tokeneng.caption(folder, photos, "rows.csv", **QUICK)
    assert [row["image"] for row in rows_of("listed.jsonl")] == [f"photos/{name}" for name in GOOD]
    assert rows_of("rows.csv")[0]["image"] == "'=1+1.png"
    whole = Path("rows.csv").read_bytes()
    Path("rows.csv").write_bytes(whole[: whole.index(b"turned.jpg")])
    asked = []
    respond = Engine.respond
    monkeypatch.setattr(Engine, "respond", lambda self, batch, n: asked.extend(batch) or respond(self, batch, n))
    tokeneng.caption(folder, photos, "rows.csv", **QUICK)
    assert len(asked) == 1 and Path("rows.csv").read_bytes() == whole

    options = ["--images", photos, "--max-new-tokens", 6, "--dtype", "float32", "-o", "rows.csv"]
    assert "7 rows in rows.csv" in cli("caption", folder, *options, "--report").stdout and Path("rows.html").exists()
    assert_refused(cli("caption", folder, *options, "--prompt", "Say."), "their prompt")
    assert_refused(cli("caption", folder, *options, "--images", photos / "sub"), "their --images")
    assert_refused(cli("caption", make_case("llava", "seeme").folder, *options), "settings")
    assert_refused(cli("caption", make_case("idefics3", "pai").folder, *options), "weights")
    assert_refused(cli("caption", folder, *options, "-o", "new.csv", "--prompt", "<image>"), "The prompt holds")
    Path("mine.csv").write_text("mine")
    assert_refused(cli("caption", folder, *options, "-o", "mine.csv"), "no record of what wrote it")
    with RowFile(Path("rows.csv")).locked():
        assert_refused(cli("caption", folder, *options), "Another job")
    assert Path("rows.csv").read_bytes() == whole and Path("mine.csv").read_text() == "mine"


def test_check_gives_the_stock_models_confidence(make_case, photos):
    case = make_case("llava", "check")
    odds = stock_odds(case, [open_photo(photos / "B.PNG")], PROMPT)
    settings = {"threshold": float(odds.sort().values[1:3].mean())}
    folder = tokeneng.export(case.folder, output="strict", settings=settings)
    lines = ["My captions", "File Name;Caption", f"b.png;{TEXT}", "B.PNG;It is day.", "lost.png;A dog.", f"B;{TEXT}"]
    Path("captions.csv").write_text("\n".join(lines))
    for _ in range(2):
        result = tokeneng.check(folder, photos, "captions.csv", "rows.jsonl", dtype="float32", report="page.html")
    first, plain, lost, again = rows_of("rows.jsonl")
    assert first == again and first["untrimmed"] == TEXT and result["trimmed"] == 2
    assert [thing["confidence"] for thing in first["things"]] == pytest.approx(odds.sigmoid().tolist(), abs=2e-4)
    assert [name in first["text"] for name in NAMES] == (odds > settings["threshold"]).tolist()
    assert (plain["text"], plain["error"]) == ("It is day.", None) and "does not exist" in lost["error"]
    sections = Path("page.html").read_text().split("<section>")[1:]
    assert ["<del>" in section for section in sections] == [True, True, False]
    options = ["--images", photos, "--captions", "captions.csv", "-o", "other.csv"]
    assert_refused(cli("check", make_case("llava", "pai").folder, *options), "has no self-check")


def test_two_processes_equal_one(make_case, photos):
    folder = make_case("llava", "seeme").folder
    tokeneng.caption(folder, photos, "one.jsonl", **QUICK)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    options = "--images photos --max-new-tokens 6 --batch-size 3 --dtype float32 --device cpu -o two.jsonl"
    command = [sys.executable, "-m", "tokeneng", "caption", folder, *options.split()]
    running = [subprocess.Popen(command, env=os.environ | shared | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    assert [process.wait() for process in running] == [0, 0]
    assert rows_of("two.jsonl") == rows_of("one.jsonl")


@pytest.mark.parametrize(
    "pair",
    [("llava", "vcd+check"), ("idefics3", "seeme+check"), ("qwen3_5", "pai+check"), ("qwen3_vl", "dola+check")]
    + [("gemma3", "check"), ("mplug_owl2", "check")],
    ids="+".join,
)
def test_finished_rows_leave_the_batch_and_change_nothing(make_case, pair):
    engine = Engine(4, None, "cpu", "float32")
    model, _ = engine.load(make_case(*pair).folder)
    texts = ["A dog is here.", TEXT, "It is day. A cat is here.", "It is a bus. " + TEXT]
    readings = [engine.see(engine.encode(photo(seed), PROMPT), PROMPT) for seed in range(4)]
    batch = [Request(one, PROMPT, script(model, text, [2])) for one, text in zip(readings, texts, strict=True)]
    alone = [engine.respond([request], 0)[0] for request in batch]
    rows = []
    model.register_forward_hook(
        lambda _, __, given, ___: rows.append(given.get("request") and len(given["input_ids"])), with_kwargs=True
    )
    for found, expected in zip(engine.respond(batch, 0), alone, strict=True):
        assert found.things and [t.odds for t in found.things] == pytest.approx(
            [t.odds for t in expected.things], abs=1e-3
        )
    assert list(dict.fromkeys(filter(None, rows))) == [4, 3, 2, 1]


def test_odd_names_and_a_csv_that_was_saved_again(make_case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("~draft.png", "a" * 250 + ".png", "z.png"):
        photo(0).save(name)
    Path("broken.png").write_bytes(b"")
    folder = make_case("llava", "pai").folder
    assert tokeneng.caption(folder, ".", "rows.csv", sidecar=True, **QUICK)["errors"] == 1 and Path("z.txt").exists()
    rows = rows_of("rows.csv")
    with Path("rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows[:-1])])
    tokeneng.caption(folder, ".", "rows.csv", **QUICK)
    assert rows_of("rows.csv") == rows
    file = RowFile(Path("rows.csv"))
    file.append([Row("b.png", "One\r\r\ntwo")])
    assert list(file.rows())[-1].text == "One\ntwo"


def test_a_real_kill(make_case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for index in range(90):
        photo(index).save(f"photos/{index:02}.png")
    folder = make_case("llava", "pai").folder
    options = "--images photos --max-new-tokens 6 --batch-size 3 --dtype float32 -o rows.csv"
    with subprocess.Popen([sys.executable, "-m", "tokeneng", "caption", folder, *options.split()]) as job:
        while job.poll() is None and not (Path("rows.csv").exists() and b"05.png" in Path("rows.csv").read_bytes()):
            time.sleep(0.005)
        job.kill()
    assert 5 < len(rows_of("rows.csv")) < 90
    for name in ("rows.csv", "whole.csv"):
        tokeneng.caption(folder, "photos", name, **QUICK)
    assert rows_of("rows.csv") == rows_of("whole.csv") and len(rows_of("rows.csv")) == 90


def test_attention_by_head_is_plain_attention():
    torch.manual_seed(0)
    parts = [torch.randn(2, 9, 3, 8).transpose(1, 2) for _ in range(3)]
    expected = torch.nn.functional.scaled_dot_product_attention(*parts, scale=0.3).transpose(1, 2)
    torch.testing.assert_close(attend_by_head(None, *parts, None, scaling=0.3)[0], expected)


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_packed_bfloat16_is_as_near_to_float32_as_plain_bfloat16(make_case, family):
    case = make_case(family, "paint")
    inputs = case.encode(("Describe it.", [photo(0)]))
    models = [tokeneng.load(case.folder, device="cpu", dtype=dtype)[0] for dtype in ("float32", "bfloat16")]
    models.append(Engine(1, None, "cpu", "bfloat16").load(case.folder)[0])
    with torch.no_grad():
        exact, plain, packed = (model(**inputs).logits for model in models)
    assert 0 < (packed - exact).norm() <= 1.25 * (plain - exact).norm()


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError("CUDA out of memory. Tried to"), MemoryError()])
def test_running_out_of_memory_names_the_remedy(make_case, photos, monkeypatch, fault):
    monkeypatch.setattr(Engine, "respond", Mock(side_effect=fault))
    command = ["caption", make_case("llava", "paint").folder, "--images", photos, "-o", "rows.jsonl"]
    assert_refused(cli(*command), "ran out of memory", "--batch-size")
