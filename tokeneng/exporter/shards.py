"""Finding a source's weight files, and checking them by their headers alone."""

from pathlib import Path
from typing import NamedTuple

from ..checkpoint.weights import Header, read_header, stays_inside
from ..plumbing.files import read_json
from .source import Source

MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


class Shards(NamedTuple):
    names: list[str]
    index_file: str | None
    weight_map: dict[str, str]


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
