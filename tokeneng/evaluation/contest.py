"""`tune --method auto`: each method's default settings against the others'."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..cards import catalog
from ..checkpoint.config import base_config, exported_settings
from ..exporter.architecture import recognise
from ..exporter.export import export
from .benchmarks.base import Benchmark, Item
from .benchmarks.chair import PROMPT
from .calibration import NothingNamed, calibrate
from .generating import Answerer, reading_order
from .trials import search

AUTO = "auto"
# The likeliest to help come first, since the budget may end. The pairs come last.
CONTENDERS = ("check", "paint", "pai", "seeme", "spin", "dola", "vcd", "fastv")
PAIRS = ("paint+check", "pai+check")
CALIBRATION_TAKES = 1 / 4  # At most, of the time that is left.


def enter(answerer: Answerer, origin: Path, method: str, tokens: int) -> tuple[Path, Mapping[str, Any]]:
    """An export that shares the origin's weight files. A model without a calibration of its own gets one."""
    folder = origin.with_name(f"default-{method}")
    export(origin, method, folder, preset="default", link=True)
    settings = exported_settings(folder)
    if catalog.checks(method) and "odds" not in recognise(base_config(folder), folder.name).known:
        end = answerer.deadline
        answerer.deadline -= (1 - CALIBRATION_TAKES) * (end - time.monotonic())
        try:
            items = [Item(name, PROMPT, None) for name in answerer.files]
            settings["threshold"] = calibrate(answerer, folder, settings, items, tokens)["threshold"]
        except NothingNamed:
            pass  # It keeps the plain threshold.
        finally:
            answerer.deadline = end
    return folder, settings


def hold_contest(answerer: Answerer, origin: Path, benchmarks: Sequence[Benchmark], holdout: float) -> dict[str, Any]:
    """As `search`, with the winner's `method`. Where none wins, there are no `settings`."""
    family = base_config(origin)["model_type"]
    methods = [
        method
        for method in (*sorted(CONTENDERS, key=reading_order), *PAIRS)
        if not catalog.refusal(method, family, "torch") and (benchmarks[0].recall or not catalog.checks(method))
    ]
    todo = [partial(enter, answerer, origin, method, benchmarks[0].max_new_tokens) for method in methods]
    found = search(answerer, benchmarks, todo, holdout)
    if not found["beats_base"]:
        lost = "No method wins: none was ahead of the base model on both parts of the images. No preset was written."
        return found | {"settings": None, "conclusion": lost}
    winner = found["settings"]["method"]
    return found | {"method": winner, "conclusion": f"The winner is {winner}. {found['conclusion']}"}
