"""Finding the self-check's threshold from photographs alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .benchmarks.base import Item
from .generating import Answerer

ENOUGH_THINGS = 200
DENY_ALL = 1e6  # Under this threshold every glimpse is asked about every thing, which gives its best odds.
SHARES = np.linspace(0, 1, 21)


class NothingNamed(ValueError):
    pass


def calibrate(
    answerer: Answerer, folder: Path, settings: Mapping[str, Any], items: Sequence[Item], tokens: int
) -> dict[str, Any]:
    """The threshold that denies `share` of the things in the captions that are written before the deadline."""
    records = [
        record for record in answerer.records(folder, {**settings, "threshold": DENY_ALL}, items, tokens) if record
    ]
    odds = [value for record in records for value in record["odds"].values()]
    if not odds:
        raise NothingNamed(
            f"The {len(records)} captions named nothing to check. Use photographs of things, "
            "or raise --budget or --max-new-tokens."
        )
    return {
        "threshold": round(float(np.quantile(odds, settings["share"])), 3),
        "share": settings["share"],
        "images": len(records),
        "things": len(odds),
        "odds": np.quantile(odds, SHARES).round(2).tolist(),
    }


def calibration_text(found: Mapping[str, Any]) -> str:
    text = (
        f"A threshold of {found['threshold']} denies {found['share']:.0%} of the {found['things']} things "
        f"in {found['images']} captions."
    )
    return text + " That is few things, so it is rough: add photographs." * (found["things"] < ENOUGH_THINGS)
