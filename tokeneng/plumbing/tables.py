"""Reading rows from CSV, TSV, JSON and JSON Lines, as people save them."""

import csv
import io
import json
import re
import string
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

SIZE_LIMIT = 1_000_000_000  # COCO's largest annotation file has 470 MB.
OTHER_FORMATS = (".xls", ".ods", ".numbers", ".parquet", ".arrow", ".pkl", ".pt", ".zip", ".gz")
UNQUOTED = re.compile(r'(^|\t)"(?!([^"\t]|"")*"(\t|$))')  # A cell that opens a quotation and does not end with it.
TEXT_FORMULA = re.compile(r'^="(.*)"$')  # How spreadsheets are made to keep leading zeros.
Columns = Mapping[str, Sequence[str]]  # Each column's accepted names, the most specific first.


@dataclass
class Record:
    place: str  # Its file and line, for messages.
    values: dict[str, Any]  # Under our own column names.
    cells: dict[str, Any]  # Under the file's.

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
    if path.suffix.lower() == ".xlsx":
        return read_workbook(path)
    if path.suffix.lower() in OTHER_FORMATS:
        raise ValueError(f"{path.suffix} files such as {path} are not read. Save it as CSV, .xlsx or JSON Lines.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: 'CSV UTF-8').") from None


def read_workbook(path: Path) -> str:
    """A workbook's one filled sheet, as CSV."""
    import openpyxl

    def read(data_only: bool) -> dict[str, list[tuple[Any, ...]]]:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=data_only)) as book:
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs state too few rows.
            return {sheet.title: list(sheet.values) for sheet in book.worksheets}

    try:
        sheets, formulas = read(data_only=True), read(data_only=False)
    except BadZipFile, KeyError, SyntaxError:
        raise ValueError(f"{path} is not an Excel workbook. Save it again, or as 'CSV UTF-8'.") from None
    cells = zip(*(chain.from_iterable(chain.from_iterable(book.values())) for book in (sheets, formulas)), strict=False)
    if any(value is None and formula is not None for value, formula in cells):
        raise ValueError(f"{path} has formulas with no stored result. Save it from a spreadsheet, as 'CSV UTF-8'.")
    filled = {title: rows for title, rows in sheets.items() if any(any(row) for row in rows)}
    if len(filled) > 1:
        raise ValueError(f"{path} has several sheets: {', '.join(filled)}. Save the right one as 'CSV UTF-8'.")
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(row for rows in filled.values() for row in rows)
    return text.getvalue()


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


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs) and (lost := [key for key, value in pairs if content[key] != value]):
        raise KeyError(lost[0])
    return content


def parse_json(path: Path, text: str) -> list[tuple[int, Any]]:
    """The JSON values in a text, one after another, each with its line."""
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys)
    space = re.compile(r"[^\s,]")
    values = []
    end = 0
    line = 1
    while match := space.search(text, end):
        start = match.start()
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {error.lineno} is not valid JSON ({error.msg}). Repair that line."
            ) from None
        except KeyError as error:
            raise ValueError(f"{path} gives {error} two values, from line {line} on. Keep one, or join them.") from None
        values.append((line, value))
        line += text.count("\n", start, end)
    return values


def is_json(text: str) -> bool:
    return re.match(r'\s*(\{|\[\s*[{\]"\[])', text) is not None


def read_document(path: Path) -> dict[str, Any]:
    """A file's content if it is one JSON object."""
    values = parse_json(path, text) if is_json(text := read_text(path)) else []
    return values[0][1] if len(values) == 1 and isinstance(values[0][1], dict) else {}


def json_rows(path: Path, values: list[tuple[int, Any]], columns: Columns) -> list[tuple[str, Any]]:
    """Of JSON Lines, a list, a list under one key, or a map from the first column to the second."""
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict) and len(pick(whole, columns)) < 2:
        tables = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(tables) == 1:
            whole = tables[0]
        elif whole and not pick(whole, columns) and all(isinstance(value, str) for value in whole.values()):
            first, second, *_ = (names[0] for names in columns.values())
            whole = [{first: key, second: value} for key, value in whole.items()]
    if isinstance(whole, list):
        return [(f"{path}, entry {number}", value) for number, value in enumerate(whole, 1)]
    return [(f"{path}, line {line}", value) for line, value in values]


def json_records(path: Path, values: list[tuple[int, Any]], columns: Columns) -> list[Record]:
    records = []
    for place, row in json_rows(path, values, columns):
        if not isinstance(row, dict):
            raise ValueError(f"{place} is not a JSON object. Give one object for each row.")
        if isinstance(row.get("doc"), dict):  # lmms-eval's samples.
            row = row["doc"] | row
        records += [Record(place, pick(row, columns), row)] if row else []
    return records


def csv_records(path: Path, text: str, columns: Columns) -> list[Record]:
    """The header is the first line that names two known columns under some separator; lines above it are titles."""
    lines = io.StringIO(text).readlines()
    for top, line in enumerate(lines[:50]):
        for separator in ",;\t|":
            header = next(csv.reader([line[:10_000].replace("\0", "")], delimiter=separator, skipinitialspace=True), [])
            indices = {re.sub(r"(?i)^(object)[\W_]?1$", r"\1", name): index for index, name in enumerate(header)}
            if len(places := pick(indices, columns)) >= 2:
                return table_records(path, lines[top + 1 :], top + 1, separator, header, places)
    wanted = ", ".join(names[0] for names in columns.values())
    raise ValueError(f"{path} has no header line. Start it with the names of its columns, from: {wanted}.")


def table_records(
    path: Path, lines: list[str], top: int, separator: str, header: list[str], places: dict[str, int]
) -> list[Record]:
    names, records = [plain_name(name) for name in header], []
    if twice := [header[i] for column, i in places.items() if names.count(names[i]) > 1 and column != "objects"]:
        raise ValueError(f"{path} has two columns named '{twice[0]}'. Rename one.")
    width = max(index for index, name in enumerate(names) if name) + 1
    # Scripts write tabs between cells without quoting them, and a caption may then begin with a quotation.
    is_raw = separator == "\t" and all(line.count("\t") == len(header) - 1 for line in lines if line.strip())
    is_raw = is_raw and any(UNQUOTED.search(line) for line in lines)
    quoting: Any = csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL
    csv.field_size_limit(SIZE_LIMIT)  # Some tables hold their images.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
    stems = [name.rstrip(string.digits) for name in names]
    spread = [index for index, stem in enumerate(stems) if "objects" in places and stem == stems[places["objects"]]]
    try:
        for cells in reader:
            place = f"{path}, line {top + reader.line_num}"
            if not any(cell.strip() for cell in cells) or cells == header:
                continue
            if any(cell.strip() for cell in cells[width:]):
                if width - 1 not in spread:
                    raise ValueError(
                        f"{place} has more cells than the header. Put quotes around text with '{separator}'."
                    )
                cells[width - 1] = ",".join(cells[width - 1 :])  # One object to a cell.
            cells = [TEXT_FORMULA.sub(r"\1", cell.strip()) for cell in cells]
            values = {column: cells[index] for column, index in places.items() if index < len(cells)}
            if spread:
                values["objects"] = ",".join(cells[index] for index in spread if index < len(cells))
            records.append(Record(place, values, dict(zip(header, cells, strict=False))))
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
