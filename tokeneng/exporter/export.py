"""`tokeneng export`."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import catalog
from ..cards.card import render_card
from ..cards.presets import choose_settings
from ..files import read_json, replace_text, write_json
from .architecture import recognise
from .bundle import modeling_source
from .manifest import CARD, Manifest
from .processing import complete_processor, copy_small_files, pack_vocabulary
from .shards import Shards, check_shards, find_shards
from .source import Source, find_source
from .staging import check_output, staged
from .transfer import copy_and_hash, link_file


def place_weights(source: Source, shards: Shards, folder: Path, link: bool) -> dict[str, dict[str, Any]]:
    """Copy or link the weight files, and return their manifest entries."""
    origin = source.download(shards.names)
    headers, digests = check_shards(origin, shards), {}
    if link:
        for name in shards.names:
            link_file(origin / name, folder / name)
    else:
        unhashed = [origin / name for name in shards.names if name not in source.hashes]
        digests = copy_and_hash({origin / name: folder / name for name in shards.names}, unhashed)
    entries = {}
    for name in shards.names:
        digest = source.hashes.get(name) or digests.get(origin / name)
        proof = {"sha256": digest} if digest else {"header_sha256": headers[name].sha256}
        entries[name] = {"size": (folder / name).stat().st_size, **proof, "from_source": True}
    return entries


def export(
    model: str | Path,
    method: str,
    output: str | Path | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    preset: str | Path | None = None,
    revision: str | None = None,
    link: bool = False,
    force: bool = False,
) -> Path:
    """Write a checkpoint with a method built in, and return its folder.

    `model` is an alias, a Hub id or a folder. `settings` override the `preset`, which is "default", "paper" or a file.
    """
    method = catalog.method_name(method)
    source = find_source(model, revision)
    if "config.json" not in source.files:
        raise ValueError(f"{model} has no config.json. Name a transformers checkpoint.")
    architecture = recognise(read_json(source.path("config.json")), source.name)
    if reason := catalog.refusal(method, architecture.family, "torch"):
        raise ValueError(reason)
    chosen = choose_settings(method, architecture.known, architecture.depth, preset, settings or {})
    target = Path(output or f"{source.name}-{method}").expanduser().resolve()
    check_output(target, source.folder, force)
    shards = find_shards(source)
    manifest = Manifest(
        method, architecture.family, {"name": source.name, "repo": source.repo, "commit": source.commit}
    )
    with staged(target, force) as folder:
        copy_small_files(source, folder)
        complete_processor(folder, architecture)
        config = architecture.export_config(chosen)
        if (
            getattr(chosen, "stop_on_repeat", None)
            or hasattr(chosen, "stop_on_repeat")
            and (folder / "tokenizer.json").exists()
        ):
            config["vocabulary"] = pack_vocabulary(folder)
        write_json(folder / "config.json", config)
        replace_text(folder / architecture.modeling_file(method), modeling_source(method, architecture.family))
        replace_text(folder / CARD, render_card(source, architecture, chosen, target.name, False, False))
        if shards.index:
            shutil.copyfile(source.path(shards.index), folder / shards.index)
        manifest.files = place_weights(source, shards, folder, link)
        manifest.write(folder)
    return target
