"""The choices that were made for an earlier export, which carry over to the next unless they are named again."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..cards import catalog
from ..cards.presets import as_calibrated, choose_settings
from ..checkpoint.manifest import MANIFEST, Manifest
from ..plumbing.files import read_json
from .architecture import Architecture, recognise
from .source import Source, folder_source


@dataclass
class Earlier:
    method: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    precision: str | None = None  # Of its ONNX graphs.
    standalone: bool = False
    longest_edge: int | None = None
    manifest: Manifest | None = None  # A checkpoint that a trainer saved has none.

    def settings_for(self, method: str) -> dict[str, Any]:
        """Those of the methods that both have. PAINT's `alpha` is not VCD's."""
        shared = set(method.split("+")) & set(str(self.method).split("+"))
        names = {item.name for part in shared for item in fields(catalog.settings_class(part))}
        return {name: value for name, value in self.settings.items() if name in names}


def read_earlier(source: Source) -> Earlier:
    settings = as_calibrated(read_json(source.path("config.json")).get("mitigation") or {})
    earlier = Earlier(settings.pop("method", None), settings)
    if "onnx_config.json" in source.files:
        earlier.precision = read_json(source.path("onnx_config.json"))["precision"]
    if MANIFEST in source.files:
        earlier.manifest = Manifest.read(source.download([MANIFEST]))
        earlier.longest_edge = earlier.manifest.longest_edge
        earlier.standalone = bool(earlier.manifest.standalone)
    return earlier


def read_replaced(output: Path, architecture: Architecture) -> Earlier:
    """Of the export that --force replaces, what its owner chose: the settings that differ from the defaults."""
    if not ((output / MANIFEST).is_file() and (output / "config.json").is_file()):
        return Earlier()
    try:
        earlier = read_earlier(folder_source(output))
        old = recognise(read_json(output / "config.json"), output.name)
        defaults = choose_settings(catalog.method_name(str(earlier.method)), old.known, old.depth, None, {})
    except ValueError:  # A damaged export is what --force is for.
        return Earlier()
    usual = json.loads(json.dumps(asdict(defaults)))
    earlier.settings = {name: value for name, value in earlier.settings.items() if value != usual.get(name)}
    if (old.family, old.depth, old.known) != (architecture.family, architecture.depth, architecture.known):
        report_choices(earlier.settings, {})
        return Earlier()
    return earlier


def report_choices(chosen: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    kept = [name for name, value in chosen.items() if json.dumps(now.get(name)) == json.dumps(value)]
    dropped = [name for name in chosen if name not in kept]
    for names, text in (
        (kept, "Kept from the export that is replaced: %s. `--preset default` resets them."),
        (dropped, "No longer in force: %s."),
    ):
        if names:
            logging.getLogger("tokeneng").warning(text, ", ".join(f"{n}={json.dumps(chosen[n])}" for n in names))
