"""Reading rows from CSV, TSV, JSON and JSON Lines, as people save them."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SIZE_LIMIT = 1_000_000_000  # COCO's largest annotation file has 470 MB.
Columns = Mapping[str, Sequence[str]]  # Each column's accepted names, the most specific first.


@dataclass
class Record:
    place: str  # Its file and line, for messages.
    values: dict[str, Any]

    def __getitem__(self, column: str) -> Any:
        if self.values.get(column) is None:
            raise ValueError(f"{self.place} has no {column}. Fill it in, or remove the row.")
        return self.values[column]

    def text(self, column: str) -> str:
        if not (value := str(self[column]).strip()):
            raise ValueError(f"{self.place} has an empty {column}. Fill it in, or remove the row.")
        return value


def read_text(path: Path) -> str:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file. Check its path.")
    if path.stat().st_size > SIZE_LIMIT:
        raise ValueError(f"{path} is over the limit of 1 GB. Split it.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8').") from None


def plain_name(name: object) -> str:
    return re.sub(r"[\W_]+", "", str(name).lower())


def pick(row: Mapping[Any, Any], columns: Columns) -> dict[str, Any]:
    """A row's values under our own column names."""
    plain = {plain_name(key): value for key, value in row.items()}
    return {
        column: plain[found[0]]
        for column, names in columns.items()
        if (found := [name for name in map(plain_name, names) if name in plain])
    }


def parse_json(path: Path, text: str) -> list[tuple[int, Any]]:
    """The JSON values in a text, one after another, each with its line."""
    values, decoder, end, line, space = [], json.JSONDecoder(), 0, 1, re.compile(r"[^\s,]")
    while match := space.search(text, end):
        start = match.start()
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {error.lineno} is not valid JSON ({error.msg}). Repair that line."
            ) from None
        values.append((line, value))
        line += text.count("\n", start, end)
    return values


def is_json(text: str) -> bool:
    return re.match(r'\s*(\{|\[\s*[{\]"\[])', text) is not None


def json_records(path: Path, values: list[tuple[int, Any]], columns: Columns) -> list[Record]:
    rows = [(f"{path}, line {line}", value) for line, value in values]
    if len(values) == 1 and isinstance(whole := values[0][1], dict) and not pick(whole, columns):
        tables = [value for value in whole.values() if isinstance(value, list)]  # A list under one key.
        values = [(1, tables[0])] if len(tables) == 1 else values
    if len(values) == 1 and isinstance(values[0][1], list):
        rows = [(f"{path}, entry {number}", value) for number, value in enumerate(values[0][1], 1)]
    for place, value in rows:
        if not isinstance(value, dict):
            raise ValueError(f"{place} is not a JSON object. Give one object for each row.")
    return [Record(place, pick(value, columns)) for place, value in rows if value]


def csv_records(path: Path, text: str, columns: Columns) -> list[Record]:
    """The header is the first line that names two known columns under some separator; lines above it are titles."""
    lines = io.StringIO(text).readlines()
    for top, line in enumerate(lines[:50]):
        for separator in ",;\t|":
            header = next(csv.reader([line[:10_000].replace("\0", "")], delimiter=separator, skipinitialspace=True), [])
            if len(places := pick({name: index for index, name in enumerate(header)}, columns)) >= 2:
                return table_records(path, lines[top + 1 :], top + 1, separator, header, places)
    wanted = ", ".join(names[0] for names in columns.values())
    raise ValueError(f"{path} has no header line. Start it with the names of its columns, from: {wanted}.")


def table_records(
    path: Path, lines: list[str], top: int, separator: str, header: list[str], places: dict[str, int]
) -> list[Record]:
    names, records = [plain_name(name) for name in header], []
    if twice := [header[index] for index in places.values() if names.count(names[index]) > 1]:
        raise ValueError(f"{path} has two columns named '{twice[0]}'. Rename one.")
    width = max(index for index, name in enumerate(names) if name) + 1
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=separator != "\t")
    try:
        for cells in reader:
            place = f"{path}, line {top + reader.line_num}"
            if not any(cell.strip() for cell in cells) or cells == header:
                continue
            if any(cell.strip() for cell in cells[width:]):
                if places.get("objects") != width - 1:
                    raise ValueError(
                        f"{place} has more cells than the header. Put quotes around text with '{separator}'."
                    )
                cells[width - 1] = ",".join(cells[width - 1 :])  # One object to a cell.
            records.append(Record(place, {k: cells[i].strip() for k, i in places.items() if i < len(cells)}))
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {top + reader.line_num} is not valid CSV ({error}). Check its quotes."
        ) from None
    return records


def read_records(path: Path, columns: Columns) -> list[Record]:
    text = read_text(path)
    text = re.sub(
        r"\A\s*(#|//|```).*\n(?=\s*[\[{])|^```\s*\Z", "\n", text, flags=re.MULTILINE
    )  # A comment, or a fence.
    if not text.strip():
        raise ValueError(f"{path} is empty. Name a file with at least one row.")
    records = json_records(path, parse_json(path, text), columns) if is_json(text) else csv_records(path, text, columns)
    if not records:
        raise ValueError(f"{path} has no rows. Name a file with at least one.")
    return records
