"""Writing an export's files."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..checkpoint.manifest import CARD, MANIFEST, Manifest
from ..checkpoint.privacy import find_leak, portable
from ..modeling import check
from ..modeling.check.things import WORD_LIST
from ..modeling.decoding import read_generation_config
from ..modeling.settings import Settings
from ..plumbing.files import read_json, replace_text, write_json
from ..plumbing.transfer import copy_and_hash, link_file, share_file
from .adapters import merge_adapter
from .architecture import Architecture
from .bundle import modeling_source
from .card import render_card
from .processing import check_text_files, complete_processor, copy_small_files, store_longest_edge
from .refusals import check_generation, check_weight_names
from .shards import Shards, check_shards
from .source import Source
from .standalone import strip_pytorch

Placing = Literal["copy", "link", "share", "leave"]  # "share" links where it can; "leave" leaves them with the source.
Entries = dict[str, dict[str, Any]]


@dataclass
class Recipe:
    """An export whose options have been checked."""

    source: Source
    architecture: Architecture
    settings: Settings
    shards: Shards
    precision: str | None = None  # Of the ONNX graphs, if there are any.
    longest_edge: int | None = None
    adapter: Source | None = None
    earlier: Manifest | None = None  # If the source is an export.
    standalone: bool = False

    @property
    def source_repos(self) -> list[str]:
        """The repositories that a push must not write to. An earlier export's own may be replaced."""
        base = self.earlier.source["repo"] if self.earlier and not self.adapter else self.source.repo
        return [repo for repo in (base, self.adapter and self.adapter.repo) if repo]

    def protected_folders(self, output: Path) -> list[Path]:
        """The sources' folders. An earlier export may be made again in its own, unless an adapter needs it."""
        if self.earlier and not self.adapter and self.source.folder == output:
            return []
        return [source.folder for source in (self.source, self.adapter) if source and source.folder]

    @property
    def converts(self) -> bool:
        conversion = self.architecture.conversion
        if (conversion and conversion.rewrites_weights) or self.shards.names[0].endswith(".bin"):
            return True
        return bool(self.source.folder and find_leak(map(self.source.path, self.shards.names)))

    @property
    def rewrites_weights(self) -> bool:
        return self.converts or self.adapter is not None

    def write(self, folder: Path, name: str, placing: Placing) -> Manifest:
        """Fill a folder. `name` is what the card's snippet loads."""
        self.write_small_files(folder)
        weights = self.write_weights(folder, "share" if self.adapter or self.standalone else placing)
        if self.adapter:
            merge_adapter(self.adapter, folder)
            weights = {}
        self.check_against_manifest(weights)
        origin = self.origin(weights)
        if placing == "share" and not (self.earlier and self.earlier.lists(weights)):
            origin["only_copy"] = True  # They were trained in the folder that this export replaces.
        manifest = Manifest(self.settings.method, self.architecture.family, origin, weights)
        manifest.longest_edge = self.longest_edge
        if self.precision:
            from .onnx.export import write_graphs

            write_graphs(folder, self.precision, self.standalone)
            manifest.format = "onnx"
        if self.standalone:
            strip_pytorch(folder, manifest)
        replace_text(folder / CARD, render_card(manifest, self.source, self.architecture, self.settings, name))
        if leak := find_leak(path for path in folder.rglob("*") if path.is_file()):
            raise ValueError(f"The source's {leak.name} holds a credential, which would be published. Remove it.")
        manifest.write(folder)
        return manifest

    def write_small_files(self, folder: Path) -> None:
        method = self.settings.method
        copy_small_files([self.source, *filter(None, [self.adapter])], folder)
        if self.architecture.conversion:
            self.architecture.conversion.write_processor(folder)
        complete_processor(folder, self.architecture, method)
        if self.longest_edge is not None:
            store_longest_edge(folder, self.longest_edge)
        check_text_files(folder, self.settings)
        write_json(folder / "config.json", self.architecture.export_config(self.settings))
        generation = read_generation_config(folder)
        check_generation(generation, self.source.name)
        if self.precision:
            from ..modeling.runner.rules import check_rules

            check_rules(generation)
        if self.settings.checks:
            shutil.copyfile(Path(check.__file__).with_name(WORD_LIST), folder / WORD_LIST)
        replace_text(
            folder / self.architecture.modeling_file(method), modeling_source(method, self.architecture.family)
        )

    def check_names(self, keys: Iterable[str]) -> None:
        check_weight_names(keys, self.architecture, self.source.name)

    def write_weights(self, folder: Path, placing: Placing) -> Entries:
        """Returns the manifest's entries for the files that are the source's, unchanged."""
        if self.converts:
            from .conversions.weights import convert_weights

            self.check_names(convert_weights(self.source, self.shards, self.architecture.conversion, folder))
            return {}
        if not self.source.folder:  # Before any download.
            self.check_names(self.shards.weight_map)
        if index := self.shards.index_file:
            write_json(folder / index, portable(read_json(self.source.path(index))))
        entries: Entries = {name: {"size": self.source.files[name]} for name in self.shards.names}
        unhashed = [name for name in entries if name not in self.source.hashes]
        proofs = self.place_weights(folder, placing, unhashed) if placing != "leave" or unhashed else {}
        proofs |= {name: {"sha256": digest} for name, digest in self.source.hashes.items()}
        for name in entries.keys() & self.source.xet_hashes.keys():
            entries[name]["xet_hash"] = self.source.xet_hashes[name]
        return {name: entry | proofs[name] | {"from_source": True} for name, entry in entries.items()}

    def place_weights(self, folder: Path, placing: Placing, unhashed: list[str]) -> Entries:
        """Returns a hash of each file, or for a link only of its header."""
        names = self.shards.names
        origin = self.source.download(names)
        headers = check_shards(origin, self.shards)
        self.check_names(key for header in headers.values() for key in header.tensors)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if placing in ("link", "share"):
                (link_file if placing == "link" else share_file)(origin / name, folder / name)
        proofs = {name: {"header_sha256": header.sha256} for name, header in headers.items()}
        if placing == "link" or self.adapter:
            return proofs
        copies = {origin / name: folder / name for name in names if placing == "copy"}
        digests = copy_and_hash(copies, [origin / name for name in unhashed])
        return proofs | {name: {"sha256": digests[origin / name]} for name in unhashed}

    def check_against_manifest(self, weights: Entries) -> None:
        """`save_pretrained` into an export rewrites config.json too. If only the weights differ, they are damaged."""
        if not self.earlier or self.earlier.changed(self.source.download(["config.json"]), ["config.json"]):
            return
        for name, entry in weights.items():
            listed = self.earlier.files.get(name, {})
            if any(key in listed and listed[key] != entry[key] for key in entry.keys() & {"size", "sha256"}):
                raise ValueError(
                    f"{name} has changed since {self.source.name} was exported. Export its base model again, "
                    f"or if you changed the weights yourself, delete {MANIFEST} and choose another --output."
                )

    def origin(self, weights: Entries) -> dict[str, Any]:
        """Where the weights came from. An earlier export passes its own source on, if they are still the same."""
        origin = self.source.identity()
        if self.earlier and (self.adapter or self.earlier.lists(weights)):
            for name, entry in weights.items():
                entry["from_source"] = self.earlier.files[name].get("from_source", False)
            origin = dict(self.earlier.source)
        if tower := self.architecture.conversion and self.architecture.conversion.tower:
            origin["vision_tower"] = tower.identity()
        if self.adapter:
            origin["adapter"] = self.adapter.identity()
        return origin
