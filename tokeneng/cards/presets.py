"""Choosing an export's settings: the method's preset, then the known model's, then the user's."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..modeling.check.settings import CheckSettings
from ..modeling.settings import Depth, Settings, unknown
from ..plumbing.files import read_json
from . import catalog

PRESETS = ("default", "paper")
PRESET_FORMAT = 1


def read_preset(path: Path, method: str) -> dict[str, Any]:
    content = read_json(path)
    if content.get("format_version", PRESET_FORMAT) != PRESET_FORMAT:
        raise ValueError(f"{path} was written by a later tokeneng. Upgrade tokeneng to read it.")
    if not isinstance(content.get("settings"), dict):
        raise ValueError(f"{path} is not a preset: it has no `settings`. Make one with `tokeneng tune`.")
    if content.get("method", method) not in (method, *method.split("+")):
        raise ValueError(f"{path} is a preset for {content['method']}, not {method}. Change --method or --preset.")
    if content.get("beats_base") is False:
        logging.getLogger("tokeneng").warning("When %s was tuned, its settings did not beat the base model.", path)
    return as_calibrated(content["settings"])


def resolve_shares(values: Mapping[str, Any], depth: Depth) -> dict[str, Any]:
    """A layer written as {"share": x} is floor(x times the decoder's depth), and at least 1."""
    return {
        name: max(1, int(value["share"] * depth.decoder)) if isinstance(value, dict) and "share" in value else value
        for name, value in values.items()
    }


def named_preset(name: str, method: str, model: Mapping[str, Any], depth: Depth) -> dict[str, Any]:
    values = catalog.method_facts(method).get("presets", {}).get(name, {})
    for part in method.split("+"):
        values = values | model.get("default" if part == catalog.CHECK else name, {}).get(part, {})
    return resolve_shares(values, depth)


def calibrated_threshold(model: Mapping[str, Any], share: float) -> float:
    """A known model's `odds` are the thresholds for evenly spaced shares, from 0 to 1."""
    if "odds" not in model:
        return CheckSettings.threshold
    odds = model["odds"]
    place = share * (len(odds) - 1)
    below = min(int(place), len(odds) - 2)
    return round(odds[below] + (place - below) * (odds[below + 1] - odds[below]), 2)


def as_calibrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored threshold holds for the judge that it was found with, and one that is not named is the plain one."""
    plain = {name: getattr(CheckSettings, name) for name in ("count_weight", "margin")}
    return {**plain, **stored} if "threshold" in stored else dict(stored)


def choose_settings(
    method: str,
    model: Mapping[str, Any],
    depth: Depth,
    preset: str | Path | None,
    overrides: Mapping[str, Any],
    earlier: Mapping[str, Any] | None = None,
) -> Settings:
    """`model` is the source's entry among the known models, and may be empty. A named preset replaces `earlier`."""
    kept = dict(earlier or {})
    if "share" in overrides and kept.get("threshold") == calibrated_threshold(model, kept.get("share", 0)):
        del kept["threshold"]  # It followed the share, and goes on doing so.
    if not preset:
        values = named_preset("default", method, model, depth) | kept
    elif str(preset).lower() in PRESETS:
        values = named_preset(str(preset).lower(), method, model, depth)
    elif (path := Path(preset).expanduser()).is_file():
        values = kept | read_preset(path, method)
        if values.get("method", method) != method:  # It is for one of a pair.
            values = named_preset("default", method, model, depth) | values | {"method": method}
    else:
        raise ValueError(f"{unknown('preset', preset, PRESETS)} A file from `tokeneng tune` works too.")
    settings = catalog.settings_class(method).parse(values | dict(overrides), depth)
    if not isinstance(settings, CheckSettings) or "threshold" in overrides:
        return settings
    if "share" in overrides and ("threshold" in values or "odds" not in model):
        logging.getLogger("tokeneng").warning(
            "The threshold does not follow `share` without a calibration. Run `tokeneng tune --share %s`.",
            settings.share,
        )
    if "count_weight" in overrides and settings.count_weight != values.get("count_weight", 0) and "odds" in model:
        raise ValueError("The calibration does not hold for another `count_weight`. Set `threshold` too.")
    if "threshold" in values:
        return settings
    return replace(settings, threshold=calibrated_threshold(model, settings.share))
