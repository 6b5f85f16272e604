"""Answers on disk, filed under what produced them, so that a rerun repeats nothing and reuses nothing stale."""

import contextlib
import json
from pathlib import Path
from typing import Any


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
