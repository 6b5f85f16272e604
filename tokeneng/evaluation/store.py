"""Answers on disk, filed under what produced them, so that a rerun repeats nothing and reuses nothing stale."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any

from ..checkpoint.config import base_config
from ..exporter.processing import PROCESSOR_FILE
from ..exporter.source import ADAPTER
from ..plumbing.files import read_json, write_json
from ..plumbing.transfer import copy_and_hash


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:20]


class WeightHashes:
    """The hashes of weight files, remembered for as long as the file system shows a file untouched."""

    def __init__(self, results: Path) -> None:
        self.path = results / "weight-hashes.json"
        self.known: dict[str, str] = {}
        with contextlib.suppress(ValueError, OSError):
            self.known = read_json(self.path)

    def of(self, paths: list[Path]) -> dict[Path, str]:
        """A file's ctime moves when it is written or replaced, and unlike its mtime cannot be set back."""
        stats = {path: path.stat() for path in paths}
        keys = {path: digest(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats.items()}
        if new := [path for path in paths if keys[path] not in self.known]:
            self.known |= {keys[path]: sha256 for path, sha256 in copy_and_hash({}, new).items()}
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_json(self.path, self.known)
        return {path: self.known[keys[path]] for path in paths}


def base_identity(folder: Path, hashes: WeightHashes) -> str:
    """The same for all exports of one base model."""
    paths = [path for path in sorted(folder.iterdir()) if path.is_file()]
    weights = hashes.of([path for path in paths if path.suffix in (".safetensors", ".bin")])
    small = {p: file_digest(p) for p in paths if PROCESSOR_FILE.fullmatch(p.name) or p.name == ADAPTER}
    return digest([part for _, part in sorted((weights | small).items())], base_config(folder))


class AnswerStore:
    """One run's answers. Each process appends to a file of its own."""

    def __init__(self, folder: Path, run: str, rank: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{run}.{rank}.jsonl"
        self.records: dict[str, Any] = {}  # By key. Each has an `answer`, and after the self-check its findings.
        for path in sorted(folder.glob(f"{run}.*.jsonl")):
            for line in path.read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # A kill can tear the last line, whose item is then asked again.
                    record = json.loads(line)
                    self.records.setdefault(record["key"], record)

    def add(self, records: list[dict[str, Any]]) -> None:
        with self.path.open("ab+") as file:
            torn = file.tell() > 0 and file.seek(-1, 2) >= 0 and file.read(1) != b"\n"
            file.write(b"\n" * torn + "".join(json.dumps(record) + "\n" for record in records).encode())
        self.records |= {record["key"]: record for record in records}
