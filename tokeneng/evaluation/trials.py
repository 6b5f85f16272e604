"""Comparing settings with the base model on images with truth."""

import copy
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from ..cards import catalog
from ..cards.presets import resolve_shares
from ..checkpoint.config import base_config
from ..exporter.architecture import recognise
from .benchmarks.base import SHORT_ANSWER, Answered, Benchmark, Item
from .evaluate import sample_images
from .generating import Answerer
from .statistics import POINTS, Baseline

Candidate = Callable[[], tuple[Path, Mapping[str, Any]]]  # Gives an export and its settings, when its turn comes.


def object_questions(items: Sequence[Item]) -> list[Item]:
    """Like POPE's adversarial split: up to three objects that are there, and as many that often come with them."""
    together: dict[str, Counter[str]] = {}
    for item in items:
        for name in item.truth:
            together.setdefault(name, Counter()).update(item.truth)
    questions = []
    for item in items:
        present = random.Random(item.image).sample(sorted(item.truth), min(3, len(item.truth)))
        company = sum((together[name] for name in present), Counter())
        absent = sorted(together.keys() - item.truth, key=lambda name: (-company[name], name))[: len(present)]
        for name in present + absent:
            text = f"Is there {'an' if name[0] in 'aeiou' else 'a'} {name} in the image?{SHORT_ANSWER}"
            questions.append(Item(item.image, text, "yes" if name in item.truth else "no"))
    return questions


def judge(comparisons: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """A candidate's gain in points (CHAIRs below the control, plus accuracy), and any reason to reject it."""
    gains, rejected = [], None
    for found in comparisons.values():
        changes = {name: interval["change"] for name, interval in found["changes"].items()}
        gains.append(-found["control"]["change"] if "control" in found else changes["accuracy"])
        if "control" in found and max(changes["repeating"], changes["looping"]) > POINTS["repeating"]:
            rejected = "it loops"
        elif found.get("degraded"):
            rejected = f"the captions read worse, as {found['degraded']}"
        elif "control" in found and changes["chair_s"] < 0 and gains[-1] <= 0:
            rejected = "it wins only by saying less"
        elif "control" in found and changes["chair_s"] > 0 >= changes["recall"]:
            rejected = "it hallucinates more"
    return {"gain": sum(gains), "beats_base": not rejected and min(gains) >= 0 < sum(gains), "rejected": rejected}


class Trials:
    """Compares settings with the base model on one part of the images."""

    def __init__(self, answerer: Answerer, benchmarks: Sequence[Benchmark], images: set[str]) -> None:
        self.answerer = answerer
        self.benchmarks = []
        self.baselines: dict[str, Baseline] = {}
        for benchmark in map(copy.copy, benchmarks):
            benchmark.items = [item for item in benchmark.items if item.image in images]
            self.benchmarks += [benchmark] * bool(benchmark.items)

    def surprises(self, answered: Answered) -> list[dict[str, float]]:
        """Every export has the base model, so the one that is loaded serves."""
        return self.answerer.surprises(self.folder, answered)

    def run(self, folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
        self.folder = folder
        comparisons = {}
        for benchmark in self.benchmarks:
            question = (benchmark.items, benchmark.max_new_tokens)
            answered = self.answerer.answer(folder, settings, *question)
            if benchmark.name not in self.baselines:
                self.baselines[benchmark.name] = Baseline(
                    benchmark, self.answerer.answer(folder, None, *question), self.surprises
                )
            base = self.baselines[benchmark.name]
            comparisons[benchmark.name] = base.compare(answered) | {"base": base.scores}
        return {"settings": settings, **judge(comparisons), "results": comparisons}


def candidate_settings(
    folder: Path, defaults: Mapping[str, Any], changes: Sequence[Mapping[str, Any]] | None
) -> list[Candidate]:
    """The model's defaults, then each change to them. Those that the user gives replace the whole list."""
    method, found = defaults["method"], []
    depth = recognise(base_config(folder), folder.name).depth
    for change in changes or [{}, *catalog.method_facts(method).get("candidates", [])]:
        settings = catalog.settings_class(method).parse({**defaults, **resolve_shares(change, depth)}, depth)
        found += [one] if (one := {"method": method, **asdict(settings)}) not in found else []
    return [partial(lambda settings: (folder, settings), one) for one in found]


def conclusion(best: Mapping[str, Any] | None, held_out: Mapping[str, Any] | None) -> str:
    if best is None or held_out is None:
        return "Nothing beat the base model: every setting was rejected, so no preset was written."
    verdicts = ", ".join(f"{name}: {found['verdict']}" for name, found in held_out["results"].items())
    if not best["beats_base"]:
        return (
            f"Nothing beat the base model. The preset holds the least harmful setting. On held-out images, {verdicts}."
        )
    if not held_out["beats_base"]:
        return f"Nothing beat the base model on held-out images ({verdicts}). The preset holds the best on the others."
    return f"The preset was ahead of the base model on both parts of the images. On the held-out part, {verdicts}."


def search(
    answerer: Answerer, benchmarks: Sequence[Benchmark], todo: Sequence[Candidate], holdout: float
) -> dict[str, Any]:
    """Try settings until the answerer's deadline, and check the best on held-out images."""
    images = answerer.files.keys()
    count = min(max(1, round(holdout * len(images))), len(images) - 1)
    held = {item.image for item in sample_images(benchmarks[0].items, count)}
    tuning = Trials(answerer, benchmarks, images - held)
    trials: list[dict[str, Any]] = []
    folders = {}
    for candidate in todo:
        began = time.monotonic()
        try:
            folder, settings = candidate()
            folders[settings["method"]] = folder
            trials.append(tuning.run(folder, settings))
        except TimeoutError:
            if not trials:
                raise
            break
        if len(trials) == 1:  # The held-out check does the first trial's work on its own images, and needs that time.
            answerer.deadline -= (time.monotonic() - began) * len(held) / (len(images) - len(held))
    best = max((t for t in trials if not t["rejected"]), key=lambda t: (t["beats_base"], t["gain"]), default=None)
    answerer.deadline = math.inf
    held_out = best and Trials(answerer, benchmarks, held).run(folders[best["settings"]["method"]], best["settings"])
    return {
        "settings": best and best["settings"],
        "beats_base": bool(best and held_out and best["beats_base"] and held_out["beats_base"]),
        "conclusion": conclusion(best, held_out),
        "images": {"tuning": len(images) - len(held), "held_out": len(held)},
        "untried": len(todo) - len(trials),
        "held_out": held_out,
        "trials": trials,
    }


def measure(answerer: Answerer, folder: Path, benchmark: Benchmark, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What calibrated settings gain. Calibration reads no truth, so no images need holding out."""
    try:
        trial = Trials(answerer, [benchmark], set(answerer.files)).run(folder, settings)
    except TimeoutError:
        return {"conclusion": "The budget ended before the benefit was measured. Run this again with --force to go on."}
    result = trial["results"][benchmark.name]
    changes = ", and ".join(
        f"{name} from {result['base'][metric]:.1f}% to {result['scores'][metric]:.1f}%"
        for name, metric in (("captions that invent an object went", "chair_s"), ("recall", "recall"))
    )
    return {
        "beats_base": trial["beats_base"],
        "conclusion": f"On these images, {changes}. The verdict against cutting captions short: {result['verdict']}.",
        "trials": [trial],
    }
