"""Exporting from, and pushing to, a Hub on loopback with the real client."""

import json
import time

import pytest
from fake_hub import READ_TOKEN, TOKEN, Reply, sha256
from support import assert_refused, python
from tiny import TINY_LLAVA

import tokeneng

EXPORT = ("export", "--model", "org/llava", "--method", "paint")
SHARDS = sorted(path.name for path in TINY_LLAVA.glob("*.safetensors"))
MANIFEST = "tokeneng_manifest.json"


@pytest.fixture
def base(hub):
    files = {path.name: path.read_bytes() for path in TINY_LLAVA.iterdir()}
    extras = {
        "README.md": b"---\nlicense: llama2\n---\n",
        "LICENSE.txt": b"terms",
        "pytorch_model.bin": b"x",
        "own.py": b"",
    }
    return hub.add("org/llava", files | extras)


@pytest.fixture
def folder(tmp_path):
    return tokeneng.export(TINY_LLAVA, "paint", tmp_path / "paint")


def pushed(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_export_downloads_only_what_it_needs(hub, base, tmp_path):
    assert hub.cli(*EXPORT, "--link", cwd=tmp_path).exit_code == 0
    manifest = json.loads((tmp_path / "llava-paint" / MANIFEST).read_text())
    assert manifest["source"] == {"name": "llava", "repo": "org/llava", "commit": base.head}
    assert [manifest["files"][name]["sha256"] for name in SHARDS] == [sha256(base.files[name]) for name in SHARDS]
    assert "LICENSE.txt" in manifest["files"] and not [line for line in hub.log if line.endswith((".bin", ".py"))]
    card = (tmp_path / "llava-paint" / "README.md").read_text()
    assert all(text in card for text in ("license: llama2", "base_model: org/llava", "LLAMA 2 Community License"))
    assert hub.cli(*EXPORT, "-o", tmp_path / "offline", "--revision", base.head, HF_HUB_OFFLINE="1").exit_code == 0


def test_sources_that_cannot_be_had(hub, base, tmp_path):
    base.gated = True
    assert_refused(hub.cli(*EXPORT, "--push-to-hub", "me/x", cwd=tmp_path), "gated", "hf auth login")
    assert_refused(hub.cli(*EXPORT, "--revision", "nope", cwd=tmp_path), "no such revision")
    assert_refused(hub.cli("export", "--model", "org/none", "--method", "pai", cwd=tmp_path), "not found")
    hub.faults["GET /api"] = ["drop"] * 50
    assert_refused(hub.cli("export", "--model", "org/new", "--method", "pai", cwd=tmp_path), "could not be reached")
    assert {path.name for path in tmp_path.iterdir()} <= {"hub-client"}


def test_push_moves_no_weights_and_loads_by_name(hub, base, tmp_path, photo_file):
    result = pushed(hub.cli(*EXPORT, "--push-to-hub", "me/paint", "--json", cwd=tmp_path))
    repo = hub.repos["me/paint"]
    assert (result["copy"], result["commit"], repo.private, len(repo.commits)) == (SHARDS, repo.head, True, 2)
    assert not hub.moved_weights() and not (tmp_path / "llava-paint").exists()
    assert not [
        name for name, content in repo.files.items() if str(tmp_path).encode() in content or TOKEN.encode() in content
    ]
    fresh = hub.environment | {"HF_HUB_CACHE": str(tmp_path / "empty")}
    assert "paint" in python(result["snippet"] + "\nprint(model.config.mitigation)", blocked=["tokeneng"], **fresh)
    assert pushed(hub.cli(*EXPORT, "--push-to-hub", "me/paint", "--json"))["commit"] == result["commit"]
    assert_refused(hub.cli("run", "me/paint", "--image", photo_file), "--trust-remote-code")
    assert pushed(hub.cli("verify", "me/paint", "--json"))["ok"]
    hub.faults["."] = [503] * 99
    assert hub.cli("run", "me/paint", "--trust-remote-code", "--max-new-tokens", 1).exit_code == 0


def test_the_self_check_loads_its_files_from_the_pinned_commit(hub, base, tmp_path):
    export = ("export", "--model", "org/llava", "--push-to-hub", "me/check", "--json", "--method")
    first = pushed(hub.cli(*export, "check", cwd=tmp_path))
    pushed(hub.cli(*export, "vcd", cwd=tmp_path))
    assert "things.txt" not in hub.repos["me/check"].files
    code = """from transformers import AutoModelForImageTextToText as Auto
print(Auto.from_pretrained("me/check", revision=sys.argv[1], trust_remote_code=True).kinds["dog"])"""
    fresh = hub.environment | {"HF_HUB_CACHE": str(tmp_path / "empty")}
    assert python(code, first["commit"], blocked=["tokeneng"], **fresh).split()[-1] == "thing"


def test_refused_copy_falls_back_to_upload(hub, base):
    hub.copies = False
    result = pushed(hub.cli(*EXPORT, "--push-to-hub", "paint", "--public", "--json"))
    assert set(SHARDS) <= set(result["upload"]) and not hub.repos["me/paint"].private
    assert all(hub.repos["me/paint"].files[name] == base.files[name] for name in SHARDS)


def test_push_sends_the_manifests_files_once(hub, folder, tmp_path):
    (folder / "secret.txt").write_text("not for the Hub")
    (folder / "README.md").write_text("My own card")
    assert "config.json" in hub.cli("push", folder, "me/x", "--dry-run").output and not hub.repos
    first = pushed(hub.cli("push", folder, "me/x", "--json"))
    repo = hub.repos["me/x"]
    assert set(repo.files) == {*json.loads((folder / MANIFEST).read_text())["files"], MANIFEST, ".gitattributes"}
    assert repo.files["README.md"] == b"My own card"
    assert first["commit"] in hub.cli("push", folder, "me/x").output and len(repo.commits) == 2

    repo.commit(repo.files | {"banner.png": b"the owner's"})
    hub.log.clear()
    second = pushed(hub.cli("push", tokeneng.export(TINY_LLAVA, "seeme", tmp_path / "seeme"), "me/x", "--json"))
    assert second["delete"] == ["modeling_paint_llava.py"] and not hub.moved_weights()
    assert len(repo.commits) == 4 and {"banner.png", "modeling_seeme_llava.py"} <= set(repo.files)


def test_repositories_that_are_protected(hub, base, folder):
    other = hub.add("me/other", {"model.safetensors": b"plain", "config.json": b"{}"})
    assert_refused(hub.cli("push", folder, "me/other"), "is public", "--public")
    assert_refused(hub.cli("push", folder, "me/other", "--public"), "--overwrite-repo")
    assert_refused(hub.cli(*EXPORT, "--push-to-hub", "ORG/Llava", "--public", "--overwrite-repo"), "source's own")
    assert len(other.commits) == len(base.commits) == 1
    assert hub.cli("push", folder, "me/other", "--public", "--overwrite-repo").exit_code == 0
    assert "model.safetensors" not in other.files and len(other.commits) == 2


def test_bad_pushes(hub, folder):
    assert_refused(hub.cli("push", folder, "me/x", HF_TOKEN=""), "needs a Hub token")
    assert_refused(hub.cli("push", folder, "me/x", HF_TOKEN=READ_TOKEN), "may not write")
    assert_refused(hub.cli("push", folder, "me/no good"), "not a Hub id")
    (folder / "modeling_paint_llava.py").write_text("")
    assert_refused(hub.cli("push", folder, "me/x"), "does not match the manifest")
    assert not hub.repos


@pytest.mark.parametrize("fault", [429, 503, "drop"])
def test_passing_faults_are_retried(hub, folder, fault):
    hub.faults = {"/commit/": [fault], "PUT": [fault]}
    assert pushed(hub.cli("push", folder, "me/x", "--json"))["commit"] == hub.repos["me/x"].head


def test_failed_push_leaves_nothing_loadable_and_resumes(hub, folder):
    hub.faults["/commit/"] = [500] * 3
    assert_refused(hub.cli("push", folder, "me/x"), "HTTP 500", "run this again")
    assert list(hub.repos["me/x"].files) == [".gitattributes"]
    hub.log.clear()
    assert hub.cli("push", folder, "me/x").exit_code == 0 and not hub.moved_weights()


def test_what_was_downloaded_works_without_the_hub(hub, base, tmp_path):
    assert hub.cli(*EXPORT, "-o", tmp_path / "online").exit_code == 0
    hub.faults["."] = [503] * 99
    for name, environment in {"down": {}, "offline": {"HF_HUB_OFFLINE": "1"}}.items():
        assert hub.cli(*EXPORT, "-o", tmp_path / name, **environment).exit_code == 0
        assert (tmp_path / name / MANIFEST).read_text().count("sha256") >= (len(SHARDS) + 5)
        assert json.loads((tmp_path / name / MANIFEST).read_text())["source"]["commit"] == base.head
    next((tmp_path / "hub-client").rglob("generation_config.json")).unlink()
    assert_refused(hub.cli(*EXPORT, "-o", tmp_path / "partial", HF_HUB_OFFLINE="1"), "could not be reached")


def test_the_hubs_refusals_are_told_apart(hub, base, folder):
    hub.faults["/commit/"] = [Reply(403, body={"error": "Private repository storage limit reached"})]
    assert_refused(hub.cli(*EXPORT, "--push-to-hub", "me/full"), "storage quota")
    hub.faults = {"validate-yaml": [Reply(502, body=b"<html>Bad gateway</html>")]}
    assert pushed(hub.cli(*EXPORT, "--push-to-hub", "me/x", "--json"))["copy"] == SHARDS and not hub.moved_weights()
    hub.faults = {"/commit/": [Reply(429, headers={"RateLimit": '"api";r=0;t=2'})]}
    start, result = time.monotonic(), hub.cli("push", folder, "me/y")
    assert result.exit_code == 0 and "wait of 3 seconds" in result.output and time.monotonic() - start >= 3


def test_files_with_only_a_xet_hash(hub, base, folder):
    hub.xet_only = True
    assert pushed(hub.cli("push", folder, "me/x", "--json"))["upload"]
    assert pushed(hub.cli("push", folder, "me/x", "--json"))["upload"] == []
    assert pushed(hub.cli(*EXPORT, "--push-to-hub", "me/y", "--dry-run", "--json"))["copy"] == SHARDS
