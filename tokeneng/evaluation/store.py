"""Answers on disk, filed under what produced them, so that a rerun repeats nothing and reuses nothing stale."""

from pathlib import Path
from typing import Any

from ..plumbing.journal import Journal


class AnswerStore:
    """One run's answers. Each process appends to a file of its own."""

    def __init__(self, folder: Path, run: str, rank: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.own = Journal(folder / f"{run}.{rank}.jsonl")
        self.records: dict[str, Any] = {}  # By key.
        for path in sorted(folder.glob(f"{run}.*.jsonl")):
            for record in filter(None, (self.own if path == self.own.path else Journal(path)).read()):
                self.records.setdefault(record["key"], record)

    def add(self, records: list[dict[str, Any]]) -> None:
        self.own.append(records)
        self.records |= {record["key"]: record for record in records}
