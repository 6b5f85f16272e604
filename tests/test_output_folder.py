"""The output folder stays its owner's, and one writer wins."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tiny import TINY_LLAVA

import tokeneng
from tokeneng.checkpoint.manifest import Manifest
from tokeneng.plumbing.files import read_json
from tokeneng.plumbing.scratch import scratch_folder

SHARD = "model-00001-of-00003.safetensors"


def export(folder, method="paint", **options):
    return tokeneng.export(TINY_LLAVA, method, folder, **options)


def assert_whole(folder):
    manifest = Manifest.read(folder)
    manifest.check(folder)
    assert len(list(folder.glob("modeling_*"))) == 1 and not list(folder.parent.rglob("*tokeneng-partial"))
    return manifest


def test_force_touches_nothing_else(tmp_path):
    folder = tmp_path / "out"
    (folder / ".git" / "refs" / "tags").mkdir(parents=True)
    export(folder).chmod(0o700)
    (folder / "config.json").chmod(0o600)
    (folder / "empty").mkdir()
    (folder / "data").symlink_to("elsewhere")
    (folder / "notes.txt").write_text("mine")
    mine = [folder, *(folder / name for name in (".git/refs/tags", "empty", "data", "notes.txt"))]
    before = [(path.lstat().st_ino, path.lstat().st_mode) for path in mine]
    assert assert_whole(export(folder, "seeme", force=True)).method == "seeme"
    assert [(path.lstat().st_ino, path.lstat().st_mode) for path in mine] == before
    assert (folder / "config.json").stat().st_mode & 0o777 == 0o600


def test_force_keeps_weights_that_were_trained_in_place(tmp_path):
    folder = export(tmp_path / "out")
    (folder / SHARD).write_bytes(trained := (folder / SHARD).read_bytes()[:-4] + b"mine")
    assert_whole(export(folder, force=True))
    assert [path.read_bytes() for path in folder.glob(f"edited-*/{SHARD}")] == [trained]


def test_force_keeps_choices_and_says_so(tmp_path, caplog):
    def settings(method="paint", **options):
        caplog.clear()
        return read_json(export(tmp_path / "out", method, force=True, **options) / "config.json")["mitigation"]

    settings(settings={"alpha": 0.33})
    assert settings("paint+check", settings={"beta": 0.1})["alpha"] == 0.33 and "Kept" in caplog.text
    assert settings("vcd")["alpha"] == 1 and "No longer in force: alpha=0.33, beta=0.1" in caplog.text
    settings("vcd", settings={"alpha": 2})
    assert settings("vcd", preset="default")["alpha"] == 1 and "alpha=2" in caplog.text


def test_a_mount_point_and_the_working_directory(tmp_path, monkeypatch):
    volume = tmp_path / "volume"
    (volume / "lost+found").mkdir(parents=True)

    def within_one_mount(move):
        def checked(source, target):
            if Path(source) == volume or Path(source).is_relative_to(volume) != Path(target).is_relative_to(volume):
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            return move(source, target)

        return checked

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, within_one_mount(getattr(os, name)))
    monkeypatch.chdir(volume)
    assert_whole(export("."))
    assert assert_whole(export(".", "pai", force=True)).method == "pai"


def test_one_of_many_writers_wins(tmp_path):
    def attempt(method):
        try:
            return export(tmp_path / "out", method, force=True)
        except FileExistsError as error:
            assert "Another export is writing" in str(error)
        return None

    with ThreadPoolExecutor(4) as pool:
        assert any(list(pool.map(attempt, ["paint", "pai", "vcd", "seeme"] * 10)))
    assert_whole(tmp_path / "out")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_files_are_moved_in(tmp_path, how):
    folder = export(tmp_path / "out", "pai")
    code = f"""
import os, sys, tokeneng
replace = os.replace
def interrupt(source, target):
    if str(target).endswith("out/{SHARD}"):
        os.replace = replace
        os.kill(os.getpid(), {int(how)})
    replace(source, target)
os.replace = interrupt
tokeneng.export(sys.argv[1], "paint", sys.argv[2], force=True)"""
    assert subprocess.run([sys.executable, "-c", code, TINY_LLAVA, folder]).returncode
    if how == signal.SIGKILL:
        assert not (folder / "config.json").exists()
        with pytest.raises(FileExistsError, match="--force"):
            export(folder)
    assert assert_whole(folder).method == "paint"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_scratch_folders_do_not_pile_up(tmp_path, how):
    code = f"""
import os, sys, pathlib
from tokeneng.plumbing.scratch import scratch_folder
with scratch_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "weights").touch()
    os.kill(os.getpid(), {int(how)})"""
    with scratch_folder(tmp_path) as living:
        subprocess.run([sys.executable, "-c", code, tmp_path])
        assert bool(list(tmp_path.rglob("weights"))) == (how == signal.SIGKILL) and living.exists()
    with scratch_folder(tmp_path):
        pass
    assert not list(tmp_path.iterdir())
