"""Measured results on cards: ours for known models, and those that an owner adds with `eval --write-card`."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..modeling.settings import Settings
from ..plumbing.files import read_json, replace_text
from . import catalog
from .summary import conditions, tables

MEASUREMENTS = catalog.CARDS / "measurements"
UNMEASURED = (
    "This method is unmeasured with these settings on this model's real weights, so it may help or harm. "
    "`tokeneng tune` looks for settings that help on your images, "
    "and `tokeneng eval` compares an export with its base model."
)
MEASURED = (
    "Measured on real weights, on COCO photographs on which no setting was chosen. "
    "They are a small sample, so the figures do not compare with published ones."
)
NO_GAIN = " **With these settings, the method showed no gain on this model.**"


def results_text(results: Mapping[str, Any]) -> str:
    """The table of a base model's run and one export's."""
    base, run = results["runs"]
    text = tables({**results, "runs": [base | {"name": "base model"}, run | {"name": "this checkpoint"}]})
    return f"{text}\n\n{conditions(results)}"


def measured_text(repo: str | None, settings: Settings) -> str:
    """Our figures hold only for the very weights and settings that they were measured with."""
    values = json.loads(json.dumps({"method": settings.method, **asdict(settings)}))
    files = [read_json(path) for path in sorted(MEASUREMENTS.glob("*.json"))]
    own = [
        measured | {"runs": [measured["runs"][0], run]}
        for measured in files
        for run in measured["runs"]
        if measured["repo"] == repo and run.get("settings") == values
    ]
    if not own:
        return UNMEASURED
    has_gain = any(results["runs"][1]["verdict"] == "better" for results in own)
    return "\n\n".join([MEASURED + NO_GAIN * (not has_gain), *map(results_text, own)])


def write_into_card(folder: Path, results: Mapping[str, Any]) -> None:
    """Add a benchmark's results, in place of any that it had before."""
    card = (folder / "README.md").read_text(encoding="utf-8-sig")
    opening, closing = f"<!-- results: {results['benchmark']} -->", "<!-- end of results -->"
    block = f"{opening}\nMeasured by this checkpoint's owner:\n\n{results_text(results)}\n{closing}"
    card, count = re.subn(
        f"{re.escape(opening)}.*?{closing}|{re.escape(UNMEASURED)}", lambda _: block, card, count=1, flags=re.S
    )
    heading = "## What was and was not measured\n"
    if not count:
        card = card.replace(heading, f"{heading}\n{block}\n", 1) if heading in card else f"{card}\n{block}\n"
    replace_text(folder / "README.md", card)
