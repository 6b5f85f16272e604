"""`tokeneng export`."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import catalog
from ..cards.card import render_card
from ..cards.presets import choose_settings
from ..files import read_json, replace_text, write_json
from ..modeling import check
from ..modeling.check.things import WORD_LIST
from ..modeling.settings import Settings, unknown
from .architecture import Architecture, recognise
from .bundle import modeling_source
from .manifest import CARD, Manifest
from .processing import check_text_files, complete_processor, copy_small_files
from .shards import Shards, check_shards, find_shards
from .source import Source, find_source
from .staging import check_output, staged
from .transfer import copy_and_hash, link_file

if TYPE_CHECKING:
    from .push import Pushed


def place_weights(source: Source, shards: Shards, folder: Path, how: str) -> dict[str, dict[str, Any]]:
    """Copy or link the weight files, or leave them with the source, and return their manifest entries."""
    unhashed, proofs = [name for name in shards.names if name not in source.hashes], {}
    if how != "leave" or unhashed:
        origin = source.download(shards.names)
        proofs = {name: {"header_sha256": header.sha256} for name, header in check_shards(origin, shards).items()}
        for name in shards.names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if how == "link":
                link_file(origin / name, folder / name)
        if how != "link":
            copies = {origin / name: folder / name for name in shards.names if how == "copy"}
            digests = copy_and_hash(copies, [origin / name for name in unhashed])
            proofs |= {name: {"sha256": digests[origin / name]} for name in unhashed}
    proofs |= {name: {"sha256": digest} for name, digest in source.hashes.items()}
    return {name: {"size": source.files[name], **proofs[name], "from_source": True} for name in shards.names}


@dataclass
class Recipe:
    """An export whose inputs have been checked."""

    source: Source
    architecture: Architecture
    settings: Settings
    shards: Shards
    precision: str | None  # Of the ONNX graphs, if there are any.

    @property
    def converts(self) -> bool:
        conversion = self.architecture.conversion
        return bool(conversion and conversion.rewrites_weights) or self.shards.names[0].endswith(".bin")

    def write(self, folder: Path, name: str, weights: str) -> Manifest:
        """Fill a folder. `name` is what the card's snippet loads, and `weights` is as for `place_weights`."""
        source, architecture, settings = self.source, self.architecture, self.settings
        origin: dict[str, Any] = {"name": source.name, "repo": source.repo, "commit": source.commit}
        if tower := architecture.conversion and architecture.conversion.tower:
            origin["vision_tower"] = {"name": tower.name, "repo": tower.repo, "commit": tower.commit}
        manifest = Manifest(settings.method, architecture.family, origin, format="onnx" if self.precision else "torch")
        copy_small_files(source, folder)
        if architecture.conversion:
            architecture.conversion.write_processor(folder)
        complete_processor(folder, architecture, settings.method)
        check_text_files(folder, settings)
        if settings.checks:
            shutil.copyfile(Path(check.__file__).with_name(WORD_LIST), folder / WORD_LIST)
        write_json(folder / "config.json", architecture.export_config(settings))
        modeling = modeling_source(settings.method, architecture.family)
        replace_text(folder / architecture.modeling_file(settings.method), modeling)
        replace_text(
            folder / CARD, render_card(source, architecture, settings, name, bool(self.precision), self.converts)
        )
        if self.converts:
            from .conversions.weights import convert_weights

            convert_weights(source, self.shards, architecture.conversion, folder)
        else:
            if self.shards.index_file:
                shutil.copyfile(source.path(self.shards.index_file), folder / self.shards.index_file)
            manifest.files = place_weights(source, self.shards, folder, weights)
        if self.precision:
            from .onnx.export import write_graphs

            write_graphs(folder, self.precision)
        manifest.write(folder)
        return manifest


def choose_precision(format: str, quantize: str | None, dtype: str | None) -> str | None:
    choices = {"format": (format, ["torch", "onnx"]), "--quantize": (quantize or "int8", ["int8"])}
    for what, (value, known) in (choices | {"dtype": (dtype or "float32", ["float32", "float16"])}).items():
        if value not in known:
            raise ValueError(unknown(what, value, known))
    if format == "torch" and (quantize or dtype):
        raise ValueError("--quantize and --dtype apply to ONNX graphs. Add --format onnx, or leave them out.")
    if quantize and dtype == "float16":
        raise ValueError("Int8 graphs are for CPUs, and float16 ones for GPUs. Pass --quantize or --dtype, not both.")
    return None if format == "torch" else quantize or dtype or "float32"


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
    format: str = "torch",
    quantize: str | None = None,
    dtype: str | None = None,
    push_to_hub: str | None = None,
    public: bool = False,
    overwrite_repo: bool = False,
    dry_run: bool = False,
) -> "Path | Pushed":
    """Write a checkpoint with a method built in. Returns its folder, or with `push_to_hub` what `push` returns.

    `model` is an alias, a Hub id or a folder. `settings` override the `preset`, which is "default", "paper" or a file.
    """
    method, precision = catalog.method_name(method), choose_precision(format, quantize, dtype)
    if not push_to_hub and (public or overwrite_repo or dry_run):
        raise ValueError("--public, --overwrite-repo and --dry-run concern a push. Add --push-to-hub REPO.")
    source = find_source(model, revision)
    if "config.json" not in source.files:
        raise ValueError(f"{model} has no config.json. Name a transformers checkpoint.")
    if "adapter_config.json" in source.files:
        raise ValueError(
            f"{model} holds a PEFT adapter. Merge it with `merge_and_unload` and export that, or remove it."
        )
    architecture = recognise(read_json(source.path("config.json")), source.name, source.folder)
    if reason := catalog.refusal(method, architecture.family, format):
        raise ValueError(reason)
    chosen = choose_settings(method, architecture.known, architecture.depth, preset, settings or {})
    recipe = Recipe(source, architecture, chosen, find_shards(source), precision)
    if link and recipe.converts:
        raise ValueError(f"{source.name}'s weights need converting, so they cannot be linked. Leave out --link.")
    if precision:
        from .onnx import require_onnx

        require_onnx()
    if push_to_hub:
        from .push import check_destination, publish

        push_to_hub = check_destination(push_to_hub, source.repo, public, overwrite_repo)
    if push_to_hub and not output:
        light = not (
            precision or recipe.converts
        )  # Otherwise the weights are written, which /tmp may have no room for.
        with tempfile.TemporaryDirectory(prefix=".tokeneng-", dir=None if light else Path.cwd()) as scratch:
            manifest = recipe.write(folder := Path(scratch), push_to_hub, "leave" if light else "copy")

            def locate(name: str) -> Path:
                return folder / name if (folder / name).exists() else source.path(name)

            return publish(manifest, locate, push_to_hub, public, overwrite_repo, dry_run)
    target = Path(output or f"{source.name}-{method.replace('+', '-')}").expanduser().resolve()
    check_output(target, source.folder, force)
    with staged(target, force) as folder:
        manifest = recipe.write(folder, push_to_hub or target.name, "link" if link else "copy")
    return publish(manifest, target.joinpath, push_to_hub, public, overwrite_repo, dry_run) if push_to_hub else target
