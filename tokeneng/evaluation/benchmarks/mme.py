"""MME (Fu et al., arXiv 2306.13394): a yes question and a no question for each image, in 14 tasks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...plumbing.tables import read_text
from .base import Answered, Item, percent
from .pope import YesNo, read_label

GROUPS = {
    "perception": (
        "existence",
        "count",
        "position",
        "color",
        "posters",
        "celebrity",
        "scene",
        "landmark",
        "artwork",
        "OCR",
    ),
    "cognition": ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning"),
}
TASKS = {task.lower(): task for tasks in GROUPS.values() for task in tasks}


def read_tasks(path: Path) -> list[tuple[Item, str | None]]:
    """The lines of one `<task>.txt` or a folder of them: image, question, label and perhaps an answer, between tabs."""
    files = [file for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.stem.lower() in TASKS]
    if not (files := [file for file in files if not file.is_dir()]):
        raise ValueError(f"{path} holds no MME task. Name the files after their tasks, such as existence.txt.")
    rows = []
    for file in files:
        for number, line in enumerate(read_text(file).split("\n"), 1):
            if line.strip():
                task, cells, place = TASKS[file.stem.lower()], line.split("\t", 3), f"{file}, line {number}"
                if len(cells) < 3:
                    raise ValueError(f"{place} needs an image, a question and a label, with tabs between. Repair it.")
                item = Item(f"{task}/{cells[0].strip()}", cells[1].strip(), read_label(cells[2], place), task)
                rows.append((item, cells[3] if len(cells) > 3 else None))
    return rows


class Mme(YesNo):
    name, headline, shown = "mme", "total", ("total", *GROUPS)  # type: ignore[assignment]

    def __init__(self, truth: Sequence[Path]) -> None:
        self.items = [item for path in truth for item, _ in read_tasks(path)]

    def read_answers(self, path: Path) -> Answered:
        """The answer files carry their own labels, which stand in for tasks that the truth lacks."""
        rows, known = read_tasks(path), {item.kind for item in self.items}
        self.items += [item for item, _ in rows if item.kind not in known]
        if extra := Counter(item for item, _ in rows) - Counter(self.items):
            item = next(iter(extra))
            raise ValueError(f"{path} repeats or changes '{item.prompt}' of {item.image}. Use the truth's own lines.")
        return [(item, answer) for item, answer in rows if answer is not None]

    def parse(self, answer: str, question: str = "") -> str | None:
        return next((word for word in ("yes", "no") if word in answer.lower()[:4]), None)

    def tally(self, answered: Answered) -> Counter[str]:
        task, right = answered[0][0].kind, [self.parse(answer) == item.truth for item, answer in answered]
        pairs = [right[index : index + 2] for index in range(0, len(right), 2)]
        counts = {"asked": len(right), "right": sum(right), "pairs": len(pairs), "both": pairs.count([True, True])}
        unparsed = sum(bool(answer.strip()) and not self.parse(answer) for _, answer in answered)
        return Counter({f"{task}.{name}": count for name, count in counts.items()} | {"unparsed": unparsed})

    def metrics(self, counts: Mapping[str, Any]) -> dict[str, Any]:
        tasks = {
            task: percent(counts[f"{task}.right"], counts[f"{task}.asked"])
            + percent(counts[f"{task}.both"], counts[f"{task}.pairs"])
            for task in TASKS.values()
            if f"{task}.asked" in counts
        }
        groups = {group: sum(tasks.get(task, 0) for task in members) for group, members in GROUPS.items()}
        return {"total": sum(tasks.values()), **groups, **tasks, "tasks_scored": len(tasks)}
