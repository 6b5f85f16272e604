"""Finding a source's weight files, and checking them by their headers alone."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..files import read_json
from .source import Source, stays_inside

HEADER_LIMIT = 100_000_000  # The safetensors format's own.
MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


class Header(NamedTuple):
    tensors: dict[str, dict[str, Any]]
    data_start: int
    sha256: str
    metadata: dict[str, str]


class Shards(NamedTuple):
    names: list[str]
    index_file: str | None
    weight_map: dict[str, str]


def plain_key(key: str) -> str:
    """One name for a weight, whether it is spelt as on disk or as in memory."""
    key = re.sub(r"(?<![^.])model\.", "", key).replace("vision_tower.vision_model.", "vision_tower.")
    return re.sub(r"^(language|text)_model\.", "", key)


def read_header(path: Path) -> Header:
    with path.open("rb", buffering=0) as file:
        length = int.from_bytes(file.read(8), "little")
        raw = file.read(length) if length < HEADER_LIMIT else b""
    try:
        tensors = json.loads(raw)
        metadata = tensors.pop("__metadata__", None) or {}
        expected = 8 + length + max((entry["data_offsets"][1] for entry in tensors.values()), default=0)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(
            f"{path} is truncated or not a safetensors file. Download it again (with Git: `git lfs pull`)."
        ) from None
    if (size := path.stat().st_size) != expected:
        raise ValueError(
            f"{path} is truncated or damaged: it has {size} bytes and needs {expected}. Download it again."
        )
    return Header(tensors, 8 + length, hashlib.sha256(raw).hexdigest(), metadata)


def find_shards(source: Source) -> Shards:
    """The weight files that transformers would load."""
    if not (index := next((name for name in MODEL_FILES if name in source.files), None)):
        raise ValueError(
            f"{source.name} has no model.safetensors, pytorch_model.bin or index of them. Download its weights, "
            "or if they are GGUF, DeepSpeed or FSDP files, convert them to those."
        )
    if not index.endswith(".json"):
        return Shards([index], None, {})
    weight_map = read_json(source.path(index)).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ValueError(f"{index} lists no weights. Download it again.")
    for name in weight_map.values():
        if not stays_inside(name):
            raise ValueError(f"{index} points outside its folder, at {name!r}. Use an index that names its own shards.")
        if name not in source.files:
            raise ValueError(f"The shard {name} is missing from {source.name}. Download it again.")
    return Shards(sorted(set(weight_map.values())), index, weight_map)


def check_shards(folder: Path, shards: Shards) -> dict[str, Header]:
    headers = {name: read_header(folder / name) for name in shards.names}
    for key, name in shards.weight_map.items():
        if key not in headers[name].tensors:
            raise ValueError(f"The weight {key} is missing from {name}. Download the checkpoint again.")
    return headers
