"""Finding a source checkpoint from an alias, a Hub id or a folder."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from .. import catalog
from ..modeling.settings import unknown

LICENCE_FILE = re.compile(r"(licen[cs]e|notice|use_policy|copying)[\w.-]*", re.IGNORECASE)


def stays_inside(name: object) -> bool:
    """Whether a file name from an index or a manifest is a plain relative path."""
    if not isinstance(name, str) or re.search(r"[\\:\0]", name):
        return False
    return all(part not in ("", ".", "..") for part in name.split("/"))


@dataclass
class Source:
    """A checkpoint's files. Those on the Hub are downloaded when first asked for."""

    name: str
    files: dict[str, int]  # Their sizes.
    folder: Path | None = None
    repo: str | None = None
    commit: str | None = None
    hashes: dict[str, str] = field(default_factory=dict)  # The SHA-256 digests that the Hub states.

    def path(self, name: str) -> Path:
        return self.download([name]) / name

    def download(self, names: Sequence[str]) -> Path:
        """The folder that holds the named files."""
        if self.folder:
            return self.folder
        from concurrent.futures import ThreadPoolExecutor

        from huggingface_hub import hf_hub_download

        from .hub import hub_errors

        repo = str(self.repo)
        with hub_errors(repo), ThreadPoolExecutor(8) as pool:
            paths = list(pool.map(lambda name: Path(hf_hub_download(repo, name, revision=self.commit)), names))
        return paths[0].parents[len(PurePosixPath(names[0]).parts) - 1]

    def licence_files(self) -> list[str]:
        return sorted(name for name in self.files if LICENCE_FILE.fullmatch(name))


def folder_source(folder: Path) -> Source:
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    return Source(
        folder.name, {p.relative_to(folder).as_posix(): p.stat().st_size for p in paths if p.is_file()}, folder
    )


def hub_source(repo: str, revision: str | None) -> Source:
    from huggingface_hub import HfApi, try_to_load_from_cache

    from .hub import UNREACHABLE, hub_errors, list_files

    name = repo.rpartition("/")[2]
    with hub_errors(repo):
        try:
            commit = str(HfApi().model_info(repo, revision=revision, timeout=30).sha)
            files = list_files(repo, commit)
        except UNREACHABLE:
            if not isinstance(cached := try_to_load_from_cache(repo, "config.json", revision=revision), str):
                raise
            snapshot = Path(cached).parent
            return Source(name, folder_source(snapshot).files, snapshot, repo, snapshot.name)
    hashes = {
        path: file.lfs.sha256 for path, file in files.items() if file.lfs and re.fullmatch(r"\w{64}", file.lfs.sha256)
    }
    return Source(name, {path: file.size for path, file in files.items()}, None, repo, commit, hashes)


def looks_like_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None


def find_source(model: str | Path, revision: str | None = None) -> Source:
    """A folder with a config wins over an alias or a Hub id of the same name."""
    path, known = Path(model).expanduser(), catalog.known_models()
    if (path / "config.json").is_file():
        if revision:
            raise ValueError(f"{model} is a folder, which has no revisions. Leave out --revision.")
        source = folder_source(path.resolve())
        if cached := re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/(\w{40})$", path.resolve().as_posix()):
            source.name, source.repo, source.commit = cached[2], f"{cached[1]}/{cached[2]}", cached[3]
        return source
    if (alias := str(model).lower()) in known:
        source = hub_source(known[alias]["repo"], revision)
        source.name = alias
        return source
    if path.exists():
        raise ValueError(f"{model} has no config.json. Name the folder that holds the checkpoint.")
    if isinstance(model, str) and looks_like_hub_id(model):
        return hub_source(model, revision)
    if isinstance(model, Path) or os.sep in model:
        raise FileNotFoundError(f"The model folder {model} does not exist. Check its path.")
    raise ValueError(f"{unknown('model', model, known)} A Hub id or an existing folder works too.")
