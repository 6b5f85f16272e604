"""Finding a model's words in a table, as harnesses and papers' repositories write them."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from .tables import Columns, Record, plain_name, read_records

# These hold a model's words and nothing else.
REPLY_COLUMNS = (
    *("prediction", "predictions", "pred", "predict", "predicted", "predicted_answer", "pred_answer", "pred_caption"),
    *("model_answer", "model_output", "model_response", "model_prediction", "response", "reply", "completion"),
    *("generated_text", "generated_caption", "generated_answer", "generation", "generated", "filtered_resps"),
)
# These do where none of those is there. Otherwise they are the question, the label or a reference.
PLAIN_COLUMNS = ("caption", "answer", "ans", "output", "outputs", "text", "resps")
LABEL_COLUMNS = ("label", "truth", "ground_truth", "expected", "expected_answer", "correct_answer", "gt", "gt_answer")
OTHER_COLUMNS = (
    *("target", "gt_ans", "gt_label", "gt_caption", "reference", "correct", "hit", "score", "question", "prompt"),
    *("query", "input", "instruction", "system", "hint", "note", "notes", "comment", "untrimmed"),
)
IS_REQUEST = re.compile(r"\?|^\W*(please|describe|write|provide|generate)\b", re.IGNORECASE)


def is_reply_like(cell: str) -> bool:
    is_sentence = " " in cell and cell.rstrip().endswith((".", "!")) or cell.count(" ") >= 5
    return is_sentence or bool(re.match(r"\W*(yes|no)\b(?![-_/.]\w)", cell, re.IGNORECASE))


def unwrapped(value: Any) -> Any:
    if isinstance(value, str) and (listed := re.fullmatch(r"""\[+(['"])([^'"]*)\1\]+""", value)):
        return listed[2]  # As pandas writes a list of one.
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value


def reply_column(path: Path, records: Sequence[Record]) -> str:
    """The one column that can hold the replies. To guess between two could score the labels as answers."""
    names = list(dict.fromkeys(name for record in records for name in record.cells))

    def cells(name: str) -> list[Any]:
        return [unwrapped(record.cells.get(name)) for record in records]

    def among(known: Iterable[str]) -> list[str]:
        return [name for name in names if plain_name(name) in map(plain_name, known)]

    def mostly(name: str, test: Callable[[str], Any]) -> bool:
        return 2 * sum(isinstance(cell, str) and bool(test(cell)) for cell in cells(name)) > len(records)

    if not (found := among(REPLY_COLUMNS)):
        known = among((*PLAIN_COLUMNS, *LABEL_COLUMNS, *OTHER_COLUMNS))
        others = [name for name in names if name not in known and mostly(name, is_reply_like)]
        found = among(PLAIN_COLUMNS)
        found = [name for name in found if not mostly(name, IS_REQUEST.search)] or found
        found += others if found else []
    if not found:
        raise ValueError(f"{path} has no column of answers among {', '.join(names)[:200]}. Name that one `prediction`.")
    if rivals := [name for name in found if cells(name) != cells(found[0])]:
        raise ValueError(
            f"Both `{found[0]}` and `{rivals[0]}` in {path} could be the model's answers. "
            "Give only the right column the name `prediction`."
        )
    return found[0]


def read_replies(path: Path, columns: Columns) -> list[Record]:
    """Rows with an `answer`, beside the given columns. A null answer is an empty one."""
    first, *others = columns.items()
    records = read_records(path, dict([first, ("answer", (*REPLY_COLUMNS, *PLAIN_COLUMNS)), *others]))
    column = reply_column(path, records)
    for record in records:
        if column not in record.cells:
            raise ValueError(f"{record.place} has no {column}. Fill it in, or remove the row.")
        if not isinstance(reply := unwrapped(record.cells[column]), str | None):
            raise ValueError(f"{record.place} has the answer {reply!r:.80}, which is not text. Give the model's words.")
        record.values["answer"] = reply or ""
    return records
