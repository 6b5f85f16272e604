"""The file that `caption` and `check` write as they go, and resume after a kill."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..plumbing.files import read_json, write_json
from ..plumbing.journal import Journal

FORMULA = r"'*\s*[=+\-@]"


@dataclass
class Row:
    image: str
    text: str = ""
    things: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None
    checked: bool = False
    untrimmed: str = ""


def as_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running a cell."""
    return f"'{text}" if re.match(FORMULA, text) else text


def from_cell(cell: str) -> str:
    return cell[1:] if re.match(f"'{FORMULA}", cell) else cell


def printable(text: str) -> str:
    """Text as both formats can hold it: a file's name need not be UTF-8, and CRLF ends a row."""
    return re.sub("\r+\n", "\n", text).encode(errors="backslashreplace").decode()


class JsonLines(Journal):
    def encode(self, row: Row) -> bytes:
        return super().encode(asdict(row))

    def decode(self, line: bytes) -> Row:
        return Row(**super().decode(line))


class Csv(Journal):
    header = (",".join(item.name for item in fields(Row)) + "\r\n").encode("utf-8-sig")  # Excel needs the mark.
    ending = b"\r\n"

    def encode(self, row: Row) -> bytes:
        cells = [row.image, row.text, json.dumps(row.things), row.error or "", json.dumps(row.checked), row.untrimmed]
        line = io.StringIO()
        csv.writer(line, quoting=csv.QUOTE_ALL).writerow(as_cell(printable(cell)) for cell in cells)
        return line.getvalue().encode()

    def may_be_whole(self, line: bytes) -> bool:
        return not line.endswith(b",")

    def decode(self, line: bytes) -> Row:
        try:
            cells = next(csv.reader([line.decode()], strict=True))
        except csv.Error as fault:
            raise ValueError(fault) from None
        image, text, things, error, checked, untrimmed = map(from_cell, cells)
        return Row(image, text, json.loads(things), error or None, json.loads(checked.lower()), untrimmed)


FORMATS = {".jsonl": JsonLines, ".csv": Csv}


class RowFile:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in FORMATS:
            raise ValueError(f"{path} must end in .jsonl or .csv. Choose another --output.")
        self.path = path
        self.journal = FORMATS[path.suffix.lower()](path)
        self.state = path.with_name(f".{path.name}.tokeneng")  # What wrote the rows, and a lock.

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.state.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.state / "lock", blocking=False):
                yield
        except Timeout:
            raise ValueError(f"Another job is writing {self.path}. Wait for it, or choose another --output.") from None

    def resume(self, job: Mapping[str, Any]) -> None:
        """Begin the file, or go on with it if the same job wrote its rows."""
        record = self.state / "job.json"
        header = self.journal.header
        is_short = not self.path.exists() or self.path.stat().st_size <= len(header)
        if is_short and (not self.path.exists() or header.startswith(self.path.read_bytes())):
            write_json(record, {"format_version": 1, **job})
            self.path.write_bytes(header)
            return
        if not record.exists():
            raise FileExistsError(f"{self.path} exists, with no record of what wrote it. Choose another --output.")
        earlier = read_json(record)
        if changed := [name for name, value in job.items() if earlier.get(name) != value]:
            raise ValueError(
                f"The rows in {self.path} differ in their {' and '.join(changed)}. Choose another --output."
            )
        if not all(self.journal.read()):
            raise ValueError(f"{self.path} was changed, and cannot be resumed. Choose another --output.")
        self.append([])

    def rows(self) -> Iterator[Row]:
        return self.journal.read()

    def append(self, rows: Sequence[Row]) -> None:
        self.journal.append(rows)
