"""Telling, without running it, whether all the code that an export would run is tokeneng's own."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..checkpoint.manifest import Manifest
from ..checkpoint.privacy import CODE_KEYS, SETTINGS_FILE
from ..exporter.bundle import shipped_code
from ..plumbing.files import read_json

RELEASED = Path(__file__).with_name("released_code.txt")


def record_line(name: str, content: bytes) -> str:
    """A file's line in `RELEASED`."""
    return f"{hashlib.sha256(content).hexdigest()}  {name}"


def own_code(manifest: Manifest) -> set[str]:
    known = set(RELEASED.read_text(encoding="utf-8").splitlines())
    todays = shipped_code(manifest.method, manifest.family)
    return known | {record_line(name, text.encode()) for name, text in todays.items()}


def code_pointers(settings: Any) -> Iterator[Any]:
    """The modules that a config names, and any other value that makes transformers fetch or run code."""
    for key, value in settings.items() if isinstance(settings, dict) else ():
        if key == "auto_map" and isinstance(value, dict):
            yield from (f"{str(target).rpartition('.')[0]}.py" for target in value.values())
        elif key in CODE_KEYS and value not in (None, "sdpa", "eager"):
            yield key
        else:
            yield from code_pointers(value)


def foreign_code(folder: Path, manifest: Manifest) -> list[str]:
    """The files that hold other code, or point to it. The manifest is no witness: whoever edits one can edit both."""
    known = own_code(manifest)
    own = {path.name for path in folder.glob("*.py") if record_line(path.name, path.read_bytes()) in known}
    may_run = [*folder.glob("modeling_*.py"), *folder.glob("run_onnx.py"), *folder.glob("custom_generate/*")]
    may_run += [*folder.glob("adapter_config.json"), *(folder / n for n in manifest.files if n.endswith(".py"))]
    foreign = {path.relative_to(folder).as_posix() for path in may_run} - own
    for path in folder.iterdir():
        if SETTINGS_FILE.fullmatch(path.name) and set(code_pointers(read_json(path))) - own - foreign:
            foreign.add(path.name)
    return sorted(foreign)
