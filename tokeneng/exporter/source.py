"""Finding a source checkpoint from an alias, a Hub id or a folder."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from ..cards import catalog
from ..modeling.settings import unknown

ADAPTER = "adapter_config.json"
LICENCE_FILE = re.compile(r"(licen[cs]e|notice|use_policy|copying)[\w.-]*", re.IGNORECASE)


@dataclass
class Source:
    """A checkpoint's files. Those on the Hub are downloaded when first asked for."""

    name: str
    files: dict[str, int]  # Their sizes.
    folder: Path | None = None
    repo: str | None = None
    commit: str | None = None
    hashes: dict[str, str] = field(default_factory=dict)  # The SHA-256 digests that the Hub states,
    xet_hashes: dict[str, str] = field(default_factory=dict)  # and its hashes of large files that have none.

    def identity(self) -> dict[str, Any]:
        return {"name": self.name, "repo": self.repo, "commit": self.commit}

    def path(self, name: str) -> Path:
        return self.download([name]) / name

    def download(self, names: Sequence[str]) -> Path:
        """The folder that holds the named files."""
        if self.folder:
            return self.folder
        from .hub import download_files

        paths = download_files(str(self.repo), str(self.commit), names)
        return paths[0].parents[len(PurePosixPath(names[0]).parts) - 1]

    def licence_files(self) -> list[str]:
        return sorted(name for name in self.files if LICENCE_FILE.fullmatch(name))


def folder_source(folder: Path) -> Source:
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*"), *folder.glob("qformer_tokenizer/*")]
    return Source(
        folder.name, {p.relative_to(folder).as_posix(): p.stat().st_size for p in paths if p.is_file()}, folder
    )


def hub_source(repo: str, revision: str | None) -> Source:
    from .hub import find_files

    name = repo.rpartition("/")[2]
    commit, files = find_files(repo, revision)
    if isinstance(files, Path):
        return Source(name, folder_source(files).files, files, repo, commit)
    hashes = {
        path: file.lfs.sha256 for path, file in files.items() if file.lfs and re.fullmatch(r"\w{64}", file.lfs.sha256)
    }
    xet_hashes = {path: file.xet_hash for path, file in files.items() if file.xet_hash and not file.lfs}
    return Source(name, {path: file.size for path, file in files.items()}, None, repo, commit, hashes, xet_hashes)


def looks_like_hub_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None


def find_source(model: str | Path, revision: str | None = None) -> Source:
    """A folder with a model or an adapter wins over an alias or a Hub id of the same name."""
    path, known = Path(model).expanduser(), catalog.known_models()
    if (path / "config.json").is_file() or (path / ADAPTER).is_file():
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
