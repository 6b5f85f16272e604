"""Reading and writing the JSON files of checkpoints and results."""

import json
import shutil
import uuid
from pathlib import Path
from typing import Any


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}). Repair or download it again.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object. Repair or download it again.")
    return content


def write_json(path: Path, content: Any) -> None:
    replace_text(path, json.dumps(content, indent=2) + "\n")


def fill_in(path: Path, defaults: dict[str, Any]) -> None:
    """Add the keys that a JSON file lacks."""
    content = read_json(path) if path.exists() else {}
    if missing := {key: value for key, value in defaults.items() if content.get(key) is None}:
        write_json(path, content | missing)


def replace_text(path: Path, text: str) -> None:
    """Write a file whole or not at all, with the mode that it had, and never through a link to another."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace", newline="\n")
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
