"""Generating a benchmark's answers: in batches, each image read once, and nothing asked twice."""

import gc
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..cards.catalog import CHECK
from ..inference.loading import load, pick_device, pick_dtype
from ..modeling.chat import encode_chat
from ..modeling.check.things import WORD_LIST
from ..modeling.features.guard import find_repeat
from ..modeling.photos import open_photo
from ..modeling.questions import answer_rows, pad_rows, question_rows, rows_interfere
from ..plumbing.files import read_json
from ..plumbing.progress import Progress
from .benchmarks.base import Answered, Item
from .processes import Processes
from .store import AnswerStore, WeightHashes, base_identity, digest, file_digest

PICTURE_BYTES = 2_000_000_000  # How much of the vision tower's work is kept for the next run.
Record = dict[str, Any]


@dataclass
class Reading:
    """An image as one base model sees it, with the first prompt that was asked about it."""

    pictures: list[Any]
    prompt: str
    ids: list[int]


def batches(prompts: Mapping[str, list[str]], size: int) -> Iterator[list[tuple[str, str]]]:
    """An image's several questions form a batch that shares its prefix. Lone questions batch across images."""
    lone = [(image, own[0]) for image, own in prompts.items() if len(own) == 1]
    groups = [[(image, prompt) for prompt in own] for image, own in prompts.items() if len(own) > 1]
    for group in (*groups, lone):
        yield from (group[start : start + size] for start in range(0, len(group), size))


class Answerer:
    """Answers items with one export after another, holding one model at a time."""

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
        if batch_size < 1:
            raise ValueError("--batch-size must be at least 1.")
        self.hashes = WeightHashes(results)
        self.results, self.files, self.batch_size, self.longest_edge = results, files, batch_size, longest_edge
        self.processes, self.dtype, self.deadline = Processes(device), dtype, math.inf
        self.image_ids = {name: file_digest(path) for name, path in files.items()}
        self.readings: dict[tuple[str, str], Reading] = {}
        self.kept_bytes = 0
        self.loaded: tuple[Path | None, Any, Any] = (None, None, None)

    def dtype_name(self, folder: Path) -> str:
        return str(pick_dtype(self.dtype, pick_device(self.processes.device), folder)).removeprefix("torch.")

    def load(self, folder: Path) -> tuple[Any, Any]:
        if self.loaded[0] != folder:
            self.loaded = (None, None, None)
            gc.collect()
            model, processor = load(
                folder, device=self.processes.device, dtype=self.dtype, longest_edge=self.longest_edge
            )
            self.loaded = (folder, model, processor)
        return self.loaded[1:]

    def read_anew(self, image: str, prompt: str) -> Reading:
        _, model, processor = self.loaded
        inputs = encode_chat(processor, [open_photo(self.files[image])], prompt)
        return Reading(model.read_images(**inputs)[0], prompt, inputs["input_ids"][0].tolist())

    def read(self, base: str, image: str, prompt: str) -> Reading:
        """An image's reading, reused where it holds all that the current method needs."""
        _, model, _ = self.loaded
        key = (base, self.image_ids[image])
        if (known := self.readings.get(key)) and all(map(model.current_method().can_use, known.pictures)):
            return known
        reading = self.read_anew(image, prompt)
        self.kept_bytes += 0 if known else sum(picture.embeds.nbytes for picture in reading.pictures)
        if known or self.kept_bytes < PICTURE_BYTES:
            self.readings[key] = reading
        return reading

    @torch.no_grad()
    def generate(self, batch: list[tuple[str, str]], readings: Mapping[str, Reading], tokens: int) -> list[Record]:
        _, model, processor = self.loaded
        if len(batch) > 1 and rows_interfere(model):
            return [record for one in batch for record in self.generate([one], readings, tokens)]
        own = [readings[image] for image, _ in batch]
        if getattr(model, "reads_instruction", False):
            own = [r if r.prompt == p else self.read_anew(i, p) for r, (i, p) in zip(own, batch, strict=True)]
        rows = [question_rows(processor, r.ids, 1, [r.prompt, p])[1] for r, (_, p) in zip(own, batch, strict=True)]
        padded = pad_rows(rows, processor.tokenizer.pad_token_id or 0, after_prefix=len(readings) == 1)
        options = {"max_new_tokens": tokens, "do_sample": False, "num_beams": 1}
        texts, output = answer_rows(model, processor, **padded, pictures=[r.pictures for r in own], **options)
        records: list[Record] = [{"answer": text} for text in texts]
        for record, review in zip(records, getattr(output, "reviews", ()), strict=False):
            record |= {"untrimmed": review.untrimmed, "odds": {thing.name: thing.odds for thing in review.things}}
        return records

    def open_store(self, folder: Path, base: str, settings: Mapping[str, Any] | None, tokens: int) -> AnswerStore:
        code = settings and [file_digest(p) for p in (*sorted(folder.glob("modeling_*.py")), *folder.glob(WORD_LIST))]
        run = f"{settings['method'] if settings else 'base'}-{digest(base, settings, code, tokens)}"
        return AnswerStore(self.results / "answers", run, self.processes.rank)

    def records(
        self, folder: Path, settings: Mapping[str, Any] | None, items: Sequence[Item], tokens: int
    ) -> list[Record | None]:
        """Each item's greedy answer under the given settings, or the base model's for None, until the deadline."""
        base = digest(base_identity(folder, self.hashes), self.dtype_name(folder), self.longest_edge)
        name = settings["method"] if settings else "base"
        store = self.open_store(folder, base, settings, tokens)
        base_store = self.open_store(folder, base, None, tokens) if name == CHECK else None
        prompts: dict[str, dict[str, str]] = {}
        for item in items:
            prompts.setdefault(item.image, {})[item.prompt] = digest(self.image_ids[item.image], item.prompt)
        done = self.processes.merge(store.records)
        planned = list(batches({image: list(own) for image, own in prompts.items()}, self.batch_size))
        todo = [rest for batch in planned if (rest := [(i, p) for i, p in batch if prompts[i][p] not in done])]
        todo = todo[self.processes.rank :: self.processes.count]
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
        return [(item, record["answer"]) for item, record in zip(items, records, strict=True) if record]


def base_records(checked: list[Record]) -> list[Record]:
    """What the self-check had before it cut is the base model's answer, unless the loop guard ended it."""
    return [
        {name: record[name] for name in ("key", "image", "prompt")} | {"answer": record["untrimmed"]}
        for record in checked
        if find_repeat(record["untrimmed"]) is None
    ]


def exported_settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json")["mitigation"]
