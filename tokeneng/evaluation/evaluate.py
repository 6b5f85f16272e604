"""`tokeneng eval`."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .. import __version__
from ..cards.results import write_into_card
from ..checkpoint.config import exported_settings
from ..inference.identity import base_identity, digest
from ..inference.locating import locate
from ..plumbing.files import replace_text, write_json
from .benchmarks import Paths, as_paths, open_benchmark
from .benchmarks.base import Item
from .image_folder import ImageFolder
from .report import render_report
from .statistics import Baseline

RESULTS_FORMAT = 1


def sample_images(items: Sequence[Item], limit: int | None) -> list[Item]:
    """The items of a fixed random choice of images."""
    if limit is not None and limit < 1:
        raise ValueError("--limit must be at least 1.")
    images = sorted({item.image for item in items})
    random.Random(0).shuffle(images)
    chosen = set(images[:limit])
    return [item for item in items if item.image in chosen]


def distinct_names(checkpoints: Mapping[Path, str | Path]) -> dict[Path, str]:
    """A Hub id, or as little of a folder's path as tells it from the other folders and from the base model."""
    paths = {folder: folder if Path(one).expanduser().is_dir() else Path(one) for folder, one in checkpoints.items()}
    names = {}
    for folder, path in paths.items():
        others = [Path("base"), *(other for other in paths.values() if other != path)]
        counts = range(1 if path == folder else 2, len(path.parts))
        count = next((n for n in counts if all(path.parts[-n:] != other.parts[-n:] for other in others)), 0)
        names[folder] = Path(*path.parts[-count:]).as_posix().lstrip("/")
    return names


def evaluate(
    benchmark: str,
    checkpoints: Paths,
    *,
    images: str | Path,
    truth: Paths,
    synonyms: str | Path | None = None,
    output: str | Path = "tokeneng-results",
    limit: int | None = None,
    prompt: str | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 8,
    longest_edge: int | None = None,
    write_card: bool = False,
    dtype: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Generate and score each export's answers beside its base model's, and write the results and a report.

    `limit` is a number of images. `prompt` replaces the request for a caption.
    """
    given = [checkpoints] if isinstance(checkpoints, str | Path) else checkpoints
    names = distinct_names({locate(one, trust_remote_code).resolve(): one for one in given})
    folders = list(names)
    folder = as_paths(output)[0]
    photos = ImageFolder(as_paths(images)[0])
    opened = open_benchmark(benchmark, truth, synonyms, photos.has_any)
    if not all(item.prompt for item in opened.items):
        raise ValueError("AMBER's questions are missing. Pass a query file as a second --truth.")
    if prompt and not opened.recall:
        raise ValueError("--prompt is for captions, and these items bring their own questions. Leave it out.")
    items = [replace(item, prompt=prompt or item.prompt) for item in sample_images(opened.items, limit)]
    opened.items = photos.attach(items, once=opened.name == "chair")
    files = photos.files
    tokens = max_new_tokens or opened.max_new_tokens

    from .generating import Answerer, reading_order

    answerer = Answerer(folder, files, batch_size=batch_size, longest_edge=longest_edge, device=device, dtype=dtype)
    groups: dict[str, list[Path]] = {}
    for one in folders:
        groups.setdefault(base_identity(one, answerer.hashes), []).append(one)
    runs, answers = [], []
    for group in groups.values():
        order = sorted(group, key=lambda one: reading_order(exported_settings(one)["method"]))
        found = {one: answerer.answer(one, exported_settings(one), opened.items, tokens) for one in order}
        mitigated = [found[one] for one in group]
        base = answerer.answer(order[-1], None, opened.items, tokens)
        baseline = Baseline(opened, base, partial(answerer.surprises, order[-1]))
        name = "base" if len(groups) == 1 else f"base of {names[group[0]]}"
        runs.append({"name": name, "scores": baseline.scores, "curve": baseline.curve()})
        for one, answered in zip(group, mitigated, strict=True):
            runs.append({"name": names[one], "settings": exported_settings(one), **baseline.compare(answered)})
        answers += [base, *mitigated]
    setup: dict[str, Any] = {
        "items": len(opened.items),
        "images": len(files),
        "max_new_tokens": tokens,
        "longest_edge": longest_edge,
    }
    setup |= {"unreadable": photos.unreadable} if photos.unreadable else {}
    setup |= {"dtype": answerer.dtype_name(folders[0]), "tokeneng": __version__}
    results: dict[str, Any] = {
        "format_version": RESULTS_FORMAT,
        "benchmark": opened.name,
        **{key: getattr(opened, key) for key in ("headline", "recall", "shown")},
        "setup": setup | {package: version(package) for package in ("torch", "transformers")},
        "runs": runs,
    }
    if answerer.processes.rank:
        return results
    rows = [
        {
            "image": item.image,
            "prompt": item.prompt,
            "truth": sorted(item.truth) if isinstance(item.truth, frozenset) else item.truth,
            "answers": [answered[index][1] for answered in answers],
        }
        for index, item in enumerate(opened.items)
    ]
    stem = folder / f"{benchmark.lower()}-{digest(results, rows)[:8]}"  # Another evaluation never overwrites this one.
    write_json(stem.with_suffix(".json"), results | {"items": rows})
    replace_text(stem.with_suffix(".html"), render_report(results, opened, answers, files))
    if write_card:
        exports = iter(one for group in groups.values() for one in group)
        for run in runs:
            if "settings" not in run:
                base_run = run
            else:
                write_into_card(next(exports), results | {"runs": [base_run, run]})
    return results | {"results": str(stem.with_suffix(".json")), "report": str(stem.with_suffix(".html"))}
