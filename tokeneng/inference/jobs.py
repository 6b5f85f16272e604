"""Working through many photographs: in batches, over processes, and on from where a file of rows ends."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ..checkpoint.config import exported_settings
from ..modeling.chat import chat_text, check_context
from ..modeling.check.review import Review
from ..modeling.photos import open_photo
from ..plumbing.progress import Progress
from .answering import end_tokens
from .engine import Engine, Request
from .identity import WeightHashes, base_identity, code_identity, digest
from .rows import Row, RowFile, printable


class Task(NamedTuple):
    image: str  # Relative to the job's folder of images.
    caption: str | None = None  # One to check, in place of the model's own.


def finished_row(task: Task, review: Review) -> Row:
    things = [{"name": t.name, "confidence": round(t.confidence, 4), "kept": t.kept} for t in review.things]
    row = Row(task.image, review.text, things, None, review.checked, review.untrimmed)
    if task.caption is not None:  # A tokenizer may respell a text that nothing was cut from.
        row.untrimmed = task.caption
        row.text = task.caption if all(thing.kept for thing in review.things) else review.text
    return row


def remaining(tasks: Sequence[Task], rows: Sequence[Row]) -> list[Task]:
    """An image can have several captions to check, and even the same one twice."""
    dictated = any(task.caption is not None for task in tasks)
    done = Counter((printable(row.image), printable(row.untrimmed) * dictated) for row in rows)
    todo = []
    for task in tasks:
        key = (printable(task.image), printable(task.caption or ""))
        done[key] -= 1
        if done[key] < 0:
            todo.append(task)
    return todo


@dataclass
class Job:
    engine: Engine
    folder: Path  # The export.
    images: Path
    prompt: str
    tokens: int | None  # None where the captions are given.

    def identity(self, state: Path) -> dict[str, Any]:
        return {
            "weights": base_identity(self.folder, WeightHashes(state)),
            "settings": exported_settings(self.folder),
            "code": code_identity(self.folder),
            "prompt": self.prompt,
            "command or --max-new-tokens": self.tokens,
            "--longest-edge": self.engine.longest_edge,
            "--dtype": self.engine.dtype_name(self.folder),
        }

    def request(self, task: Task, photo: Image.Image) -> Request:
        model, _ = self.engine.load(self.folder)
        reading = self.engine.read_photo(photo, self.prompt)
        if task.caption is None:
            return Request(reading, self.prompt)
        space = "" if model.chat.closing[-1:].isspace() else " "
        script = model.spelling.encode(space + task.caption) + end_tokens(model)[:1]
        check_context(vars(model.config.text_config), len(reading.ids) + len(script))
        return Request(reading, self.prompt, script)

    def answer(self, batch: Sequence[Task], photos: Sequence[Future[Image.Image]]) -> list[Row]:
        rows = {}
        requests = {}
        for index, (task, photo) in enumerate(zip(batch, photos, strict=True)):
            try:
                requests[index] = self.request(task, photo.result())
            except (ValueError, OSError) as error:
                message = str(error).replace(f"{self.images}/", "")  # Rows get shared, and local paths stay here.
                rows[index] = Row(task.image, error=message, untrimmed=task.caption or "")
        reviews = self.engine.respond(list(requests.values()), self.tokens or 0) if requests else []
        rows |= {index: finished_row(batch[index], review) for index, review in zip(requests, reviews, strict=True)}
        return [rows[index] for index in range(len(batch))]

    def rounds(self, tasks: Sequence[Task]) -> Iterator[list[Row]]:
        """In each round every process answers one batch, while its next batch's files are decoded."""
        size = self.engine.batch_size
        processes = self.engine.processes
        starts = range(0, len(tasks), size * processes.count)
        own = [start + size * processes.rank for start in starts]
        batches = [tasks[start : start + size] for start in own]
        with ThreadPoolExecutor(2) as pool:

            def open_batch(batch: Sequence[Task]) -> list[Future[Image.Image]]:
                return [pool.submit(open_photo, self.images / task.image) for task in batch]

            ahead = open_batch(batches[0])
            for batch, following in zip(batches, [*batches[1:], []], strict=True):
                photos, ahead = ahead, open_batch(following)
                answered = processes.merge({str(processes.rank): self.answer(batch, photos)})
                yield [row for rows in answered.values() for row in rows]

    def check_prompt(self) -> None:
        """What would fail for every photograph must end the job, and not fill the file with errors."""
        model, processor = self.engine.load(self.folder)
        text = chat_text(processor, 1, self.prompt)
        check_context(vars(model.config.text_config), len(processor.tokenizer.encode(text)))

    def run(self, tasks: Sequence[Task], output: RowFile, on_rows: Callable[[Sequence[Row]], None]) -> list[Row]:
        """All the file's rows. The first process alone writes it, and the others get none."""
        processes = self.engine.processes
        is_first = processes.rank == 0
        with output.locked() if is_first else nullcontext():
            identity = self.identity(output.state)
            if len(processes.merge({digest(identity): None})) > 1:
                raise ValueError("The processes have different weights or settings. Give each the same export.")
            rows = output.resume({**identity, "--images": digest(str(self.images.resolve()))}) if is_first else []
            on_rows(rows)
            if not (todo := processes.merge({"todo": remaining(tasks, rows)} if is_first else {})["todo"]):
                return rows
            self.check_prompt()
            done = len(tasks) - len(todo)
            with Progress(desc="Photographs", total=len(tasks), initial=done, disable=not is_first) as bar:
                for new in self.rounds(todo):
                    if is_first:
                        output.append(new)
                        on_rows(new)
                        rows += new
                    bar.update(len(new))
        return rows
