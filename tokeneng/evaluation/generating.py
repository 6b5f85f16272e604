"""Generating a benchmark's answers: in batches, each image read once, and nothing asked twice."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from ..cards.catalog import CHECK, checks, first_method
from ..inference.engine import Engine, Reading, Request, picture_bytes
from ..inference.identity import WeightHashes, base_identity, code_identity, digest, file_digest
from ..modeling.features.guard import find_repeat
from ..modeling.photos import open_photo
from ..plumbing.progress import LateProgress, Progress
from .benchmarks.base import Answered, Item
from .fluency import surprise
from .store import AnswerStore

PICTURE_BYTES = 2_000_000_000  # How much of the vision tower's work is kept for the next run.
Record = dict[str, Any]


def reading_order(method: str) -> bool:
    """PAINT's pass through the vision tower serves all methods, and no other's serves PAINT. So it sorts first."""
    return first_method(method) != "paint"


def batches(prompts: Mapping[str, list[str]], size: int) -> Iterator[list[tuple[str, str]]]:
    """An image's several questions form a batch that shares its prefix. Lone questions batch across images."""
    lone = [(image, own[0]) for image, own in prompts.items() if len(own) == 1]
    groups = [[(image, prompt) for prompt in own] for image, own in prompts.items() if len(own) > 1]
    for group in (*groups, lone):
        yield from (group[start : start + size] for start in range(0, len(group), size))


class Answerer(Engine):
    """Answers items with one export after another."""

    def __init__(
        self,
        results: Path,
        files: Mapping[str, Path],
        *,
        batch_size: int,
        longest_edge: int | None,
        device: str | None,
        dtype: str | None,
    ) -> None:
        super().__init__(batch_size, longest_edge, device, dtype)
        self.hashes = WeightHashes(results)
        self.results = results
        self.files = files
        self.deadline = math.inf
        self.image_ids = {name: file_digest(path) for name, path in files.items()}
        self.readings: dict[tuple[str, str], Reading] = {}
        self.kept_bytes = 0
        self.untrimmed: dict[str, str] = {}  # By checked answer, from which a loop may have been cut.

    def read_anew(self, image: str, prompt: str, known: Reading | None = None) -> Reading:
        inputs = self.encode(open_photo(self.files[image]), prompt)
        return self.see(inputs | {"encoded": known.pictures} if known and known.prompt == prompt else inputs, prompt)

    def read(self, base: str, image: str, prompt: str) -> Reading:
        """An image's reading, reused where it holds all that the current method needs."""
        _, model, _ = self.loaded
        key = (base, self.image_ids[image])
        if (known := self.readings.get(key)) and all(map(model.current_method().can_use, known.pictures)):
            return known
        reading = self.read_anew(image, prompt, known)
        self.kept_bytes += 0 if known else sum(map(picture_bytes, reading.pictures))
        if known or self.kept_bytes < PICTURE_BYTES:
            self.readings[key] = reading
        return reading

    def generate(self, batch: list[tuple[str, str]], readings: Mapping[str, Reading], tokens: int) -> list[Record]:
        _, model, _ = self.loaded
        requests = []
        for image, prompt in batch:
            is_stale = getattr(model, "reads_instruction", False) and readings[image].prompt != prompt
            requests.append(Request(self.read_anew(image, prompt) if is_stale else readings[image], prompt))
        records = []
        for review in self.respond(requests, tokens):
            findings = {"untrimmed": review.untrimmed, "odds": {thing.name: thing.odds for thing in review.things}}
            records.append({"answer": review.text, **(findings if checks(model.config.mitigation["method"]) else {})})
        return records

    def base_name(self, folder: Path) -> str:
        return digest(base_identity(folder, self.hashes), self.dtype_name(folder), self.longest_edge)

    def surprises(self, folder: Path, answered: Answered) -> list[dict[str, float]]:
        """How each caption reads to the base model of an export. They are kept like answers."""
        store = AnswerStore(self.results / "perplexity", self.base_name(folder), self.processes.rank)
        captions = {digest(item.prompt, text): (item.prompt, text) for item, text in answered}
        done = self.processes.merge(store.records)
        todo = self.processes.share([key for key in captions if key not in done])
        for key in LateProgress(todo, desc="perplexity", unit="caption", disable=bool(self.processes.rank)):
            self.load(folder)
            store.add([{"key": key, "figures": surprise(self, *captions[key])}])
        done = self.processes.merge(store.records)
        return [
            done[digest(item.prompt, text)]["figures"]
            | {"captions": 1, "guarded": find_repeat(self.untrimmed.get(text, text)) is not None}
            for item, text in answered
        ]

    def open_store(self, folder: Path, base: str, settings: Mapping[str, Any] | None, tokens: int) -> AnswerStore:
        code = settings and code_identity(folder)
        run = f"{settings['method'] if settings else 'base'}-{digest(base, settings, code, tokens)}"
        return AnswerStore(self.results / "answers", run, self.processes.rank)

    def records(
        self, folder: Path, settings: Mapping[str, Any] | None, items: Sequence[Item], tokens: int
    ) -> list[Record | None]:
        """Each item's greedy answer under the given settings, or the base model's for None, until the deadline."""
        base = self.base_name(folder)
        name = settings["method"] if settings else "base"
        store = self.open_store(folder, base, settings, tokens)
        base_store = self.open_store(folder, base, None, tokens) if name == CHECK else None
        prompts: dict[str, dict[str, str]] = {}
        for item in items:
            prompts.setdefault(item.image, {})[item.prompt] = digest(self.image_ids[item.image], item.prompt)
        done = self.processes.merge(store.records)
        planned = list(batches({image: list(own) for image, own in prompts.items()}, self.batch_size))
        todo = [rest for batch in planned if (rest := [(i, p) for i, p in batch if prompts[i][p] not in done])]
        todo = self.processes.share(todo)
        readings: dict[str, Reading] = {}
        is_quiet = bool(self.processes.rank or not todo)
        with Progress(desc=name, total=sum(map(len, todo)), unit="answer", disable=is_quiet) as bar:
            for batch in todo:
                if time.monotonic() > self.deadline:
                    break
                model, _ = self.load(folder)
                model.config.mitigation = settings or {}
                with torch.no_grad(), nullcontext() if settings else model.mitigation_disabled():
                    readings = {i: readings.get(i) or self.read(base, i, p) for i, p in dict(batch).items()}
                    found = self.generate(batch, readings, tokens)
                pairs = zip(batch, found, strict=True)
                records = [{"key": prompts[i][p], "image": i, "prompt": p, **record} for (i, p), record in pairs]
                store.add(records)
                if base_store:
                    base_store.add(base_records(records))
                bar.update(len(batch))
        done = self.processes.merge(store.records)
        return [done.get(prompts[item.image][item.prompt]) for item in items]

    def answer(self, folder: Path, settings: Mapping[str, Any] | None, items: Sequence[Item], tokens: int) -> Answered:
        records = self.records(folder, settings, items, tokens)
        if not all(records):
            raise TimeoutError("The time budget ran out. Finished answers are kept: run this again, or lower --limit.")
        self.untrimmed |= {one["answer"]: one["untrimmed"] for one in records if one and "untrimmed" in one}
        return [(item, record["answer"]) for item, record in zip(items, records, strict=True) if record]


def base_records(checked: list[Record]) -> list[Record]:
    """What the self-check had before it cut is the base model's answer, unless the loop guard ended it."""
    return [
        {name: record[name] for name in ("key", "image", "prompt")} | {"answer": record["untrimmed"]}
        for record in checked
        if find_repeat(record["untrimmed"]) is None
    ]
