"""`tokeneng push`. Everything goes in one commit, so the repository is never half of an export."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationCopy, CommitOperationDelete, HfApi, RepoFile, errors

from ..checkpoint.manifest import CARD, MANIFEST, Manifest
from ..checkpoint.privacy import find_leak
from ..plumbing.transfer import copy_and_hash
from .destination import Destination, open_destination
from .hub import is_over_quota, is_passing, list_files, with_retries

SNIPPET = """from transformers import AutoModelForImageTextToText, AutoProcessor

options = {{"revision": "{commit}", "trust_remote_code": True}}
processor = AutoProcessor.from_pretrained("{repo}", **options)
model = AutoModelForImageTextToText.from_pretrained("{repo}", **options)"""
STANDALONE_SNIPPET = """hf download {repo} --revision {commit} --local-dir model
python model/run_onnx.py --image photo.jpg"""


@dataclass
class Pushed:
    repo: str
    url: str
    private: bool
    upload: list[str]
    copy: list[str]  # Copied from the source, inside the Hub.
    delete: list[str]
    commit: str | None = None  # None after a dry run.
    snippet: str | None = None


def sha256(name: str, manifest: Manifest, locate: Callable[[str], Path]) -> str:
    known = name != CARD and manifest.files.get(name, {}).get("sha256")
    return known or copy_and_hash({}, [locate(name)])[locate(name)]


def xet_hash(path: Path) -> str:
    from hf_xet import hash_files

    return hash_files([str(path)])[0].hash


def is_there(name: str, remote: RepoFile | None, manifest: Manifest, locate: Callable[[str], Path]) -> bool:
    """Whether a file on the Hub has the same content. Large ones have an LFS or a Xet hash, and small ones Git's."""
    if remote is None or remote.lfs:
        return bool(remote and remote.lfs and remote.lfs.sha256 == sha256(name, manifest, locate))
    if remote.size != locate(name).stat().st_size:
        return False
    if remote.xet_hash:
        return remote.xet_hash == (manifest.files.get(name, {}).get("xet_hash") or xet_hash(locate(name)))
    blob = b"blob %d\0%b" % (remote.size, locate(name).read_bytes())
    return remote.blob_id in (hashlib.sha1(blob).hexdigest(), hashlib.sha256(blob).hexdigest())


def is_refusal(error: Exception) -> bool:
    """Whether the Hub will not copy, as opposed to failing for the moment or having no room."""
    if is_passing(error) or is_over_quota(error):
        return False
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in (400, 401, 403, 404, 405, 422)
    return "README" not in str(error)


def copyable(names: list[str], manifest: Manifest, locate: Callable[[str], Path]) -> list[str]:
    """The weight files that the source's repository holds too."""
    repo, commit = manifest.source["repo"], manifest.source["commit"]
    if not repo or not (weights := [name for name in names if manifest.files.get(name, {}).get("from_source")]):
        return []
    try:
        there = list_files(repo, commit)
    except errors.HfHubHTTPError as error:
        if is_refusal(error):
            return []
        raise
    large = {name: file for name, file in there.items() if file.lfs or file.xet_hash}
    return [name for name in weights if is_there(name, large.get(name), manifest, locate)]


def plan_push(target: Destination, manifest: Manifest, locate: Callable[[str], Path]) -> Pushed:
    names = [n for n in (*manifest.files, MANIFEST) if not is_there(n, target.files.get(n), manifest, locate)]
    if CARD in names and CARD in target.files and target.earlier:
        unchanged = sha256(CARD, manifest, locate) == target.earlier.files[CARD]["sha256"]
        names = [name for name in names if name != CARD or not unchanged]  # Its owner has edited it on the Hub.
    copies, url = copyable(names, manifest, locate), f"{HfApi().endpoint}/{target.repo}"
    uploads = [name for name in names if name not in copies]
    return Pushed(target.repo, url, target.private, uploads, copies, target.leftovers(manifest))


def commit(plan: Pushed, target: Destination, manifest: Manifest, locate: Callable[[str], Path]) -> str:
    api, source = HfApi(), manifest.source
    if target.commit is None:
        # If somebody else creates it first, that is an error: it may be public.
        api.create_repo(target.repo, private=target.private)
    message = f"Add {source['name']} with {manifest.method}, exported by tokeneng"
    additions = [CommitOperationAdd(name, locate(name)) for name in plan.upload]
    api.preupload_lfs_files(target.repo, additions, free_memory=False)  # A token that may not write fails here.
    fixed: list[Any] = [*additions, *(CommitOperationDelete(name) for name in plan.delete)]
    origin = {"src_repo_id": source["repo"], "src_repo_type": "model", "src_revision": source["commit"]}
    options: dict[str, Any] = {"commit_message": message, "parent_commit": target.commit}
    if plan.copy:
        try:
            copies = [CommitOperationCopy(name, name, **origin) for name in plan.copy]
            return api.create_commit(target.repo, fixed + copies, **options).oid
        except (errors.HfHubHTTPError, errors.FileDuplicationError, errors.EntryNotFoundError, ValueError) as error:
            if not is_refusal(error):
                raise
        fixed += [CommitOperationAdd(name, locate(name)) for name in plan.copy]
        plan.upload, plan.copy = sorted(plan.upload + plan.copy), []
    return api.create_commit(target.repo, fixed, **options).oid


def source_repos(manifest: Manifest) -> list[str]:
    return [source["repo"] for source in (manifest.source, manifest.source.get("adapter", {})) if source.get("repo")]


def publish(
    manifest: Manifest, locate: Callable[[str], Path], repo: str, public: bool, overwrite_repo: bool, dry_run: bool
) -> Pushed:
    """`locate` gives a file's path, and may download it first."""

    def attempt() -> Pushed:
        target = open_destination(repo, source_repos(manifest), public, overwrite_repo)
        plan = plan_push(target, manifest, locate)
        if not dry_run:
            changes = plan.upload or plan.copy or plan.delete
            plan.commit = commit(plan, target, manifest, locate) if changes else target.commit
            plan.snippet = (STANDALONE_SNIPPET if manifest.standalone else SNIPPET).format(
                repo=plan.repo, commit=plan.commit
            )
        return plan

    return with_retries(attempt, repo)


def push(
    folder: str | Path, repo: str, *, public: bool = False, overwrite_repo: bool = False, dry_run: bool = False
) -> Pushed:
    """Publish an export, privately unless `public`. Only the manifest's files are sent, after a check against it."""
    folder = Path(folder).expanduser()
    manifest = Manifest.read(folder)
    check_destination(repo, source_repos(manifest), public, overwrite_repo)
    manifest.check(folder)
    if leak := find_leak(folder / name for name in manifest.files):
        remedy = "Remove it" if leak.name == CARD else "Make it again with `tokeneng export --model FOLDER`"
        raise ValueError(f"{leak} holds a credential or a local path, which would be published. {remedy}.")
    return publish(manifest, folder.joinpath, repo, public, overwrite_repo, dry_run)


def check_destination(repo: str, sources: list[str], public: bool, overwrite_repo: bool) -> str:
    """Refuse early what would be refused after a long export or check. Returns the repository's full name."""
    return with_retries(lambda: open_destination(repo, sources, public, overwrite_repo).repo, repo)
