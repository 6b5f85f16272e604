"""Imports point one way."""

import ast
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "tokeneng"
ORDER = ["cli", "evaluation", "inference", "exporter", "cards", "checkpoint", "plumbing", "modeling"]


def imported_parts(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{origin}.{alias.name}".split(".")[:2] for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".")[:2] for alias in node.names)


def test_each_part_imports_only_those_below_it():
    assert {path.stem for path in PACKAGE.iterdir() if not path.name.startswith("__")} == {*ORDER, "py"}
    for path in PACKAGE.rglob("*.py"):
        if (part := path.relative_to(PACKAGE).with_suffix("").parts[0]) in ORDER:
            above = [["tokeneng", name] for name in ORDER[: ORDER.index(part)]]
            assert [name for name in imported_parts(path) if name in above] == [], path
