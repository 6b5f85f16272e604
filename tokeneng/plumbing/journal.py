"""A file that records are added to as work finishes, and that a rerun goes on from."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


class Journal:
    """JSON Lines, unless a subclass says otherwise. A kill can tear the last record, which then does not count."""

    header = b""
    ending = b"\n"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tail: tuple[int, list[Any]] | None = None  # Where an unended last line starts, and its record if whole.

    def encode(self, record: Any) -> bytes:
        return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + self.ending

    def decode(self, line: bytes) -> Any:
        return json.loads(line)

    def may_be_whole(self, line: bytes) -> bool:
        """For an unended line, where being readable does not show it."""
        return True

    def parse(self, line: bytes) -> Any:
        try:
            return self.decode(line)
        except ValueError, TypeError:
            return None

    def read(self) -> Iterator[Any]:
        """Each record, or None for a damaged one. It changes nothing, since another process may be writing."""
        with self.path.open("rb") as file:
            if file.read(len(self.header)) != self.header:
                yield None
            line = b""
            for piece in file:
                line += piece
                if line.endswith(self.ending):
                    if line.strip():
                        yield self.parse(line.removesuffix(self.ending))
                    line = b""
            whole = list(filter(None, [self.may_be_whole(line) and self.parse(line)]))
            self.tail = (file.tell() - len(line), whole) if line else None
        yield from whole

    def append(self, records: Iterable[Any]) -> None:
        """An unended line that `read` found is mended first."""
        with self.path.open("ab") as file:
            if self.tail:
                file.truncate(self.tail[0])
                records = [*self.tail[1], *records]
                self.tail = None
            file.write(b"".join(map(self.encode, records)))
