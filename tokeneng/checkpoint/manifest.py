"""The manifest: where an export came from, and each of its files' size and hash."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .. import __version__
from ..plumbing.files import read_json, write_json
from ..plumbing.transfer import copy_and_hash
from .weights import read_header, stays_inside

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
    # The file leaves these out where they are None.
    longest_edge: int | None = None
    standalone: bool | None = None

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        if not (folder / MANIFEST).is_file():
            raise ValueError(
                f"{folder} has no {MANIFEST}, which `save_pretrained` does not write. "
                "Make an export of it with `tokeneng export --model FOLDER`."
            )
        content = read_json(folder / MANIFEST)
        if content.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(f"{folder} was exported by a later tokeneng. Upgrade tokeneng to open it.")
        try:
            manifest = cls(**content)
            names = (manifest.method, manifest.family, manifest.source["name"], manifest.source["repo"] or "")
            has_names = all(isinstance(name, str) for name in names) and "commit" in manifest.source
            if (
                has_names
                and manifest.files
                and all(stays_inside(name) and e["size"] >= 0 for name, e in manifest.files.items())
            ):
                return manifest
        except TypeError, KeyError, AttributeError:
            pass
        raise ValueError(f"{folder / MANIFEST} is damaged, or names files outside its folder. Export again.")

    def write(self, folder: Path) -> None:
        """Record the folder's files that have no entry yet, and save."""
        paths = [p for p in folder.rglob("*") if p.is_file() and p.relative_to(folder).as_posix() not in self.files]
        for path, digest in copy_and_hash({}, paths).items():
            self.files[path.relative_to(folder).as_posix()] = {"size": path.stat().st_size, "sha256": digest}
        self.files = dict(sorted(self.files.items()))
        write_json(folder / MANIFEST, {key: value for key, value in asdict(self).items() if value is not None})

    def lists(self, entries: Mapping[str, Mapping[str, Any]]) -> bool:
        """Whether some files are those of this manifest, by their whole hashes."""
        known = {name: entry.get("sha256") for name, entry in self.files.items()}
        return bool(entries) and all(known.get(name) == entry.get("sha256", "") for name, entry in entries.items())

    def changed(self, folder: Path, names: Iterable[str]) -> list[str]:
        """Which of the named files differ from what was exported."""
        entries = {name: self.files[name] for name in names}
        whole = [name for name, entry in entries.items() if (folder / name).stat().st_size == entry["size"]]
        digests = copy_and_hash({}, [folder / name for name in whole if "sha256" in entries[name]])

        def matches(name: str) -> bool:
            if "sha256" in entries[name]:
                return digests[folder / name] == entries[name]["sha256"]
            return read_header(folder / name).sha256 == entries[name].get("header_sha256")

        return [name for name in entries if name not in whole or not matches(name)]

    def check(self, folder: Path) -> None:
        """Raise unless the files are as exported. The card is its owner's to edit."""
        if missing := [name for name in self.files if not (folder / name).is_file()]:
            raise ValueError(f"{folder} lacks {', '.join(missing)}. Export or download it again.")
        if changed := self.changed(folder, [name for name in self.files if name != CARD]):
            raise ValueError(
                f"The hash of {', '.join(changed)} does not match the manifest: changed since export. "
                "Export it again, with --set for other settings."
            )
