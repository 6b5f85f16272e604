"""Weight files, as far as their names and headers tell."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

HEADER_LIMIT = 100_000_000  # The safetensors format's own.


class Header(NamedTuple):
    tensors: dict[str, dict[str, Any]]
    data_start: int
    sha256: str
    metadata: dict[str, str]


def stays_inside(name: object) -> bool:
    """Whether a file name from an index or a manifest is a plain relative path."""
    if not isinstance(name, str) or re.search(r"[\\:\0]", name):
        return False
    return all(part not in ("", ".", "..") for part in name.split("/"))


def plain_key(key: str) -> str:
    """One name for a weight, whether it is spelt as on disk or as in memory."""
    key = re.sub(r"(?<![^.])model\.", "", key).replace("vision_tower.vision_model.", "vision_tower.")
    return re.sub(r"^(language|text)_model\.", "", key)


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def read_header(path: Path) -> Header:
    with path.open("rb", buffering=0) as file:
        length = int.from_bytes(file.read(8), "little")
        raw = file.read(length) if length < HEADER_LIMIT else b""
    try:
        tensors = json.loads(raw)
        metadata = tensors.pop("__metadata__", None) or {}
        expected = 8 + length + max((entry["data_offsets"][1] for entry in tensors.values()), default=0)
    except ValueError, LookupError, TypeError, AttributeError:
        raise ValueError(
            f"{path} is truncated or not a safetensors file. Download it again (with Git: `git lfs pull`)."
        ) from None
    if (size := path.stat().st_size) != expected:
        raise ValueError(
            f"{path} is truncated or damaged: it has {size} bytes and needs {expected}. Download it again."
        )
    return Header(tensors, 8 + length, hashlib.sha256(raw).hexdigest(), metadata)
