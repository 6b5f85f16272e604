"""The manifest: where an export came from, and each of its files' size and hash."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .. import __version__
from ..files import read_json, write_json
from .shards import read_header
from .source import stays_inside
from .transfer import copy_and_hash

MANIFEST = "tokeneng_manifest.json"
CARD = "README.md"
FORMAT_VERSION = 1


@dataclass
class Manifest:
    method: str
    family: str
    source: dict[str, Any]  # name, repo and commit; the last two are None for a folder.
    # By name: `size`, and `sha256` or (for linked weights) `header_sha256`. `from_source` marks unchanged weights.
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    format: str = "torch"
    format_version: int = FORMAT_VERSION
    tokeneng_version: str = __version__

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if not (folder / MANIFEST).is_file():
            raise ValueError(
                f"{folder} has no {MANIFEST}, which `save_pretrained` does not write. "
                "Make an export with `tokeneng export`."
            )
        content = read_json(folder / MANIFEST)
        if content.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(f"{folder} was exported by a later tokeneng. Upgrade tokeneng to open it.")
        try:
            manifest = cls(**content)
            if manifest.files and all(stays_inside(name) and e["size"] >= 0 for name, e in manifest.files.items()):
                return manifest
        except (TypeError, KeyError, AttributeError):
            pass
        raise ValueError(f"{folder / MANIFEST} is damaged, or names files outside its folder. Export again.")

    def write(self, folder: Path) -> None:
        """Record the folder's files that have no entry yet, and save."""
        paths = [p for p in folder.rglob("*") if p.is_file() and p.relative_to(folder).as_posix() not in self.files]
        for path, digest in copy_and_hash({}, paths).items():
            self.files[path.relative_to(folder).as_posix()] = {"size": path.stat().st_size, "sha256": digest}
        self.files = dict(sorted(self.files.items()))
        write_json(folder / MANIFEST, asdict(self))

    def check(self, folder: Path, skip: Collection[str] = ()) -> None:
        """Raise unless the files are as exported. The card is its owner's to edit."""
        entries = {folder / name: entry for name, entry in self.files.items() if name not in skip}
        if missing := [path.name for path in entries if not path.is_file()]:
            raise ValueError(f"{folder} lacks {', '.join(missing)}. Export or download it again.")
        entries.pop(folder / CARD, None)
        changed = [path for path, entry in entries.items() if path.stat().st_size != entry["size"]]
        if not changed:
            digests = copy_and_hash({}, [path for path, entry in entries.items() if "sha256" in entry])
            changed = [
                path
                for path, entry in entries.items()
                if (digests.get(path) or read_header(path).sha256) != entry.get("sha256", entry.get("header_sha256"))
            ]
        if changed:
            names = ", ".join(path.name for path in changed)
            raise ValueError(
                f"The hash of {names} does not match the manifest: changed since export. "
                "Export again, with --set for other settings."
            )
