"""`tokeneng tune`."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..cards import catalog
from ..cards.presets import PRESET_FORMAT
from ..checkpoint.config import exported_settings
from ..exporter.export import scratch_export
from ..plumbing.files import write_json
from .benchmarks import Paths, as_paths, open_benchmark
from .benchmarks.base import Benchmark, Item
from .benchmarks.chair import PROMPT, Chair
from .benchmarks.pope import YesNo
from .calibration import calibrate, calibration_text
from .contest import AUTO, hold_contest
from .evaluate import sample_images
from .generating import Answerer
from .image_folder import ImageFolder
from .trials import candidate_settings, measure, object_questions, search

CALIBRATION_LEAVES = 2 / 3  # The share of the budget that is left for measuring, where there is truth.


def open_truth(
    truth: Paths, synonyms: str | Path | None, photos: ImageFolder, limit: int | None, tokens: int | None
) -> list[Benchmark]:
    """The user's benchmark, and for captions also questions about the same objects."""
    benchmark = open_benchmark("custom", truth, synonyms, photos.has_any)
    benchmark.items = photos.attach(sample_images(benchmark.items, limit), once=bool(benchmark.recall))
    if not benchmark.recall:
        return [benchmark]
    benchmark.max_new_tokens = tokens or benchmark.max_new_tokens
    return [benchmark, YesNo(object_questions(benchmark.items))]


def tune(
    model: str | Path,
    method: str,
    *,
    images: str | Path,
    truth: Paths = (),
    share: float | None = None,
    output: str | Path | None = None,
    budget: float = 30,
    holdout: float = 0.3,
    candidates: Sequence[Mapping[str, Any]] | None = None,
    synonyms: str | Path | None = None,
    results: str | Path = "tokeneng-results",
    limit: int | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 8,
    longest_edge: int | None = None,
    revision: str | None = None,
    dtype: str | None = None,
    device: str | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Try settings for `budget` minutes, check the best on held-out images, and write it as a preset.

    The self-check's threshold is calibrated first, to deny `share` of the things. That needs no `truth`.
    The method "auto" compares the methods, and writes the winner's preset.
    """
    end = time.monotonic() + 60 * budget
    is_auto = method.strip().lower() == AUTO
    method = AUTO if is_auto else catalog.method_name(method)
    checks = not is_auto and catalog.checks(method)
    if is_auto and (candidates or not truth):
        raise ValueError("--method auto compares each method's defaults against --truth. Pass that, and no candidates.")
    preset, work, root = as_paths([output or f"{method.replace('+', '-')}-preset.json", results, images])
    if preset.exists() and not force:
        raise FileExistsError(f"{preset} already exists. Pass --force to replace it, or choose another --output.")
    if share is not None and not (checks and 0 <= share <= 1):
        raise ValueError("--share is a number from 0 to 1, for --method check or a method with +check.")
    photos = ImageFolder(root)
    needs_truth = truth or not checks
    benchmarks = open_truth(truth, synonyms, photos, limit, max_new_tokens) if needs_truth else []
    if benchmarks and method == catalog.CHECK and not benchmarks[0].recall:
        raise ValueError("The self-check leaves answers to questions alone. Pass each image's objects as --truth.")
    if not benchmarks:
        photos.attach(sample_images([Item(name, PROMPT, None) for name in photos.names], limit))
    files = photos.files
    captions = [Item(name, PROMPT, None) for name in files]
    if not (budget > 0 and 0 < holdout < 1 and len(files) >= 2):
        raise ValueError("Tuning needs two images or more, a --budget above 0, and a --holdout between 0 and 1.")
    answerer = Answerer(work, files, batch_size=batch_size, longest_edge=longest_edge, device=device, dtype=dtype)
    for parent in (work, preset.parent):
        parent.mkdir(parents=True, exist_ok=True)

    found: dict[str, Any] = {"format_version": PRESET_FORMAT, "method": method, "trials": [], "untried": 0}
    with scratch_export(model, catalog.CHECK if is_auto else method, work, revision=revision) as folder:
        settings = exported_settings(folder)
        if checks:
            answerer.deadline = end - 60 * budget * CALIBRATION_LEAVES if benchmarks else end
            settings |= {} if share is None else {"share": share}
            calibration = calibrate(answerer, folder, settings, captions, max_new_tokens or Chair.max_new_tokens)
            settings |= {"threshold": calibration["threshold"]}
            found |= {"settings": settings, "calibration": calibration, "conclusion": ""}
        answerer.deadline = end
        if is_auto:
            found |= hold_contest(answerer, folder, benchmarks, holdout)
        elif benchmarks and method == catalog.CHECK and not candidates:
            found |= measure(answerer, folder, benchmarks[0], settings)
        elif benchmarks:
            found |= search(answerer, benchmarks, candidate_settings(folder, settings, candidates), holdout)
    if "calibration" in found:
        found["conclusion"] = f"{calibration_text(found['calibration'])} {found['conclusion']}".strip()
    if found["settings"] and not answerer.processes.rank:
        write_json(preset, found)
    return found | {"preset": str(preset) if found["settings"] else None}
