"""Working through many photographs: in batches, over processes, and on from where a file of rows ends."""

import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from ..modeling.check.review import Review
from ..modeling.photos import open_photo
from ..plumbing.processes import Processes
from ..plumbing.progress import Progress
from .captioners import Captioner
from .identity import digest
from .rows import Row, RowFile, printable


class Task(NamedTuple):
    image: str  # Relative to the job's folder of images.
    caption: str | None = None  # One to check, in place of the model's own.


def finished_row(task: Task, review: Review) -> Row:
    things = [{"name": t.name, "confidence": round(t.confidence, 4), "kept": t.kept} for t in review.things]
    row = Row(task.image, review.text, things, None, review.checked, review.untrimmed)
    if task.caption is not None:  # A tokenizer may respell a text that nothing was cut from.
        row.untrimmed = task.caption
        is_cut = review.text != review.untrimmed and any(thing.denied for thing in review.things)
        row.text = review.text if is_cut else task.caption
    return row


def remaining(tasks: Sequence[Task], rows: Iterable[Row]) -> list[Task]:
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
    captioner: Captioner
    processes: Processes
    images: Path
    prompt: str
    tokens: int | None  # None where the captions are given.

    def prepare(self, task: Task) -> Any:
        try:
            return self.captioner.prepare(open_photo(self.images / task.image), task.caption)
        except ConnectionError:
            raise
        except (ValueError, OSError) as error:
            message = str(error).replace(f"{self.images}/", "")  # Rows get shared, and local paths stay here.
            return Row(task.image, error=message, untrimmed=task.caption or "")

    def answer(self, batch: Sequence[tuple[Task, Future[Any]]]) -> list[Row]:
        prepared = [(task, future.result()) for task, future in batch]
        sound = [one for _, one in prepared if not isinstance(one, Row)]
        reviews = iter(self.captioner.finish(sound) if sound else ())
        return [one if isinstance(one, Row) else finished_row(task, next(reviews)) for task, one in prepared]

    def rounds(self, tasks: Sequence[Task]) -> Generator[list[Row]]:
        """In each round every process answers one batch, while threads prepare its next."""
        size = self.captioner.batch_size
        count = self.processes.count
        starts = range(0, size * count * math.ceil(len(tasks) / size / count), size)
        batches = self.processes.share([tasks[start : start + size] for start in starts])
        pool = ThreadPoolExecutor(self.captioner.threads)
        try:
            batches.append(())  # So that the last one has a next.
            begun = ([(task, pool.submit(self.prepare, task)) for task in batch] for batch in batches)
            for current, _ in pairwise(begun):
                answered = self.processes.merge({str(self.processes.rank): self.answer(current)})
                yield [row for rows in answered.values() for row in rows]
        finally:
            self.captioner.stop()
            pool.shutdown(cancel_futures=True)

    def run(self, tasks: Sequence[Task], output: RowFile, on_rows: Callable[[Iterable[Row]], None]) -> None:
        """The first process alone writes the file."""
        processes = self.processes
        is_first = processes.rank == 0
        with output.locked() if is_first else nullcontext():
            identity = self.captioner.identity(output.state)
            identity |= {"prompt": self.prompt, "command or --max-new-tokens": self.tokens}
            if len(processes.merge({digest(identity): None})) > 1:
                raise ValueError("The processes have different weights or settings. Give each the same export.")
            plan = {}
            if is_first:
                output.resume({**identity, "--images": digest(str(self.images.resolve()))})
                on_rows(output.rows())
                plan["todo"] = remaining(tasks, output.rows())
            if not (todo := processes.merge(plan)["todo"]):
                return
            self.captioner.start()
            bar = Progress(desc="Photographs", total=len(tasks), initial=len(tasks) - len(todo), disable=not is_first)
            with bar, closing(self.rounds(todo)) as rounds:
                for new in rounds:
                    if is_first:
                        output.append(new)
                        on_rows(new)
                    bar.update(len(new))
