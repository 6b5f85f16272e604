"""Hashes that tell whether two runs had the same weights, code and inputs."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from ..checkpoint.config import base_config, exported_settings
from ..exporter.processing import PROCESSOR_FILE
from ..exporter.source import ADAPTER
from ..modeling.check.things import WORD_LIST
from ..plumbing.files import read_json, write_json
from ..plumbing.transfer import copy_and_hash

FINGERPRINT = "tokeneng-"  # Begins the `system_fingerprint` of `serve`'s replies.


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:20]


class WeightHashes:
    """The hashes of weight files, remembered for as long as the file system shows a file untouched."""

    def __init__(self, results: Path | None) -> None:
        self.path = results and results / "weight-hashes.json"
        self.known: dict[str, str] = {}
        with contextlib.suppress(ValueError, OSError):
            self.known = read_json(self.path) if self.path else {}

    def of(self, paths: list[Path]) -> dict[Path, str]:
        """A file's ctime moves when it is written or replaced, and unlike its mtime cannot be set back."""
        stats = {path: path.stat() for path in paths}
        keys = {path: digest(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}
        if new := [path for path in paths if keys[path] not in self.known]:
            self.known |= {keys[path]: sha256 for path, sha256 in copy_and_hash({}, new).items()}
            if self.path:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                write_json(self.path, self.known)
        return {path: self.known[keys[path]] for path in paths}


def base_identity(folder: Path, hashes: WeightHashes) -> str:
    """The same for all exports of one base model."""
    paths = [path for path in sorted(folder.iterdir()) if path.is_file()]
    weights = hashes.of([path for path in paths if path.suffix in (".safetensors", ".bin")])
    small = {p: file_digest(p) for p in paths if PROCESSOR_FILE.fullmatch(p.name) or p.name == ADAPTER}
    return digest([part for _, part in sorted((weights | small).items())], base_config(folder))


def code_identity(folder: Path) -> list[str]:
    return [file_digest(path) for path in (*sorted(folder.glob("modeling_*.py")), *folder.glob(WORD_LIST))]


def export_identity(folder: Path, hashes: WeightHashes, graphs: bool = False) -> dict[str, Any]:
    code = code_identity(folder)
    if graphs:
        code += hashes.of([*sorted(folder.glob("*onnx*")), *sorted(folder.glob("*.data"))]).values()
    return {"weights": base_identity(folder, hashes), "settings": exported_settings(folder), "code": code}
