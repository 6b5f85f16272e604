"""Each benchmark's files and scoring rules."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...modeling.settings import unknown
from ...plumbing.tables import read_records
from . import objects, pope
from .amber import Amber
from .chair import Chair
from .mme import Mme
from .own.benchmark import OwnObjects

NAMES = ("chair", "pope", "mme", "amber", "custom")
Paths = str | Path | Sequence[str | Path]


def as_paths(paths: Paths) -> list[Path]:
    return [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)]


def holds_questions(path: Path) -> bool:
    if path.is_dir() or objects.whole_document(path):
        return False
    values = read_records(path, pope.COLUMNS | objects.COLUMNS)[0].values
    return "question" in values and ("label" in values or "objects" not in values)


def open_benchmark(name: str, truth: Paths, synonyms: str | Path | None = None, wanted: objects.Wanted = None) -> Any:
    """`custom` is a user's own yes/no questions or objects, told apart by their columns."""
    name, paths = name.lower(), as_paths(truth)
    if name not in NAMES:
        raise ValueError(unknown("benchmark", name, NAMES))
    if not paths and name != "mme":
        raise ValueError(f"{name} needs its ground truth. Pass --truth.")
    if name == "custom" and holds_questions(paths[0]):
        questions = pope.YesNo()
        questions.read_questions(paths)
        return questions
    if name in ("chair", "custom"):
        return (Chair if name == "chair" else OwnObjects)(paths, as_paths(synonyms)[0] if synonyms else None, wanted)
    return {"pope": pope.Pope, "mme": Mme, "amber": Amber}[name](paths)


def score(
    benchmark: str, answers: str | Path, truth: Paths = (), *, synonyms: str | Path | None = None
) -> dict[str, Any]:
    """Score existing answers by a benchmark's official rules, or for `custom` by their plain sense. Rates are in %."""
    opened = open_benchmark(benchmark, truth, synonyms)
    if not (answered := opened.read_answers(as_paths(answers)[0])):
        raise ValueError(f"{answers} holds no answers. Pass the file or folder that has them.")
    return opened.score(answered)
