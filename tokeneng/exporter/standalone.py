"""Leaving only what onnxruntime needs in an export's folder."""

import hashlib
from pathlib import Path

from ..checkpoint.manifest import Manifest
from ..plumbing.files import read_json, write_json
from ..plumbing.transfer import copy_and_hash


def weights_hash(folder: Path) -> str:
    """One hash for a folder's safetensors files, by which `verify` knows a standalone export's source."""
    digests = copy_and_hash({}, list(folder.glob("*.safetensors")))
    return hashlib.sha256("".join(sorted(digests.values())).encode()).hexdigest()


def strip_pytorch(folder: Path, manifest: Manifest) -> None:
    """The model type stays the method's, so that transformers refuses the folder and cannot load it unmitigated."""
    manifest.source["weights_sha256"] = weights_hash(folder)
    manifest.standalone = True
    manifest.files = {}
    for pattern in ("*.safetensors", "*.safetensors.index.json", "modeling_*.py"):
        for path in list(folder.rglob(pattern)):
            path.unlink()
    for path in (folder / "config.json", folder / "processor_config.json"):
        write_json(path, {key: value for key, value in read_json(path).items() if key != "auto_map"})
