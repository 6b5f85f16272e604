"""Rewriting weights as safetensors with equal values, one shard at a time."""

import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ...checkpoint.weights import read_header
from ...plumbing.files import write_json
from ...plumbing.progress import LateProgress
from ..shards import Shards, find_shards
from ..source import Source
from .base import Conversion


def load_shard(path: Path) -> dict[str, torch.Tensor]:
    if path.suffix == ".safetensors":
        read_header(path)
        return load_file(path)
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError:
        tensors = None
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise ValueError(
            f"{path.name} is truncated, or holds more than tensors and is unsafe to load. Download it again."
        )
    return tensors


def convert_shard(path: Path, target: Path, rename: Callable[[str], str | None], expected: list[str]) -> dict[str, int]:
    """Returns each written weight's size."""
    tensors, kept, storages = load_shard(path), {}, set()
    if missing := [key for key in expected if key not in tensors]:
        raise ValueError(f"The weight {missing[0]} is missing from {path.name}. Download the checkpoint again.")
    for key, tensor in tensors.items():
        if new := rename(key):
            storage = tensor.untyped_storage()  # safetensors refuses tensors that share memory.
            shared = storage.data_ptr() in storages or storage.nbytes() != tensor.nbytes
            kept[new] = tensor.clone(memory_format=torch.contiguous_format) if shared else tensor.contiguous()
            storages.add(storage.data_ptr())
    if kept:
        try:
            save_file(kept, target, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{target.name} could not be written ({error}). Check that the disk has space.") from None
    return {key: tensor.nbytes for key, tensor in kept.items()}


def convert_weights(source: Source, shards: Shards, conversion: Conversion | None, folder: Path) -> list[str]:
    """Returns the weights' names."""
    weight_map: dict[str, str] = {}
    sizes: dict[str, int] = {}

    def add(origin: Source, own: Shards, rename: Callable[[str], str | None], stem: str) -> None:
        for number, name in enumerate(LateProgress(own.names, desc="Converting", unit="shard"), 1):
            target = folder / f"{stem}-{number:05}-of-{len(own.names):05}.safetensors"
            written = convert_shard(
                origin.path(name), target, rename, [k for k, v in own.weight_map.items() if v == name]
            )
            weight_map.update(dict.fromkeys(written, target.name))
            sizes.update(written)

    def tower_key(key: str) -> str | None:
        key = (
            f"vision_model.{key}"
            if key.startswith(("embeddings", "encoder", "pre_layrnorm", "post_layernorm"))
            else key
        )
        return f"vision_tower.{key}" if key.startswith("vision_model.") and not key.endswith("position_ids") else None

    add(source, shards, conversion.rename if conversion else str, "model")
    if conversion and conversion.tower and not any(key.startswith("vision_tower.") for key in weight_map):
        add(conversion.tower, find_shards(conversion.tower), tower_key, "vision")
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": dict(sorted(weight_map.items()))}
    write_json(folder / "model.safetensors.index.json", index)
    return list(weight_map)
