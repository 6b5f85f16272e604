"""The one thread that runs the model, on whatever requests are waiting."""

import logging
import threading
from collections.abc import Sequence
from typing import Protocol

from ...modeling.features.spelling import Spelling
from .completion import Completion

GATHERING = 0.03  # Seconds for which a batch that is not full waits for one more request.


class Worker(Protocol):
    batch_size: int
    checks: bool
    spelling: Spelling

    def run(self, batch: Sequence[Completion]) -> None: ...


class Batcher(threading.Thread):
    def __init__(self, worker: Worker) -> None:
        super().__init__(daemon=True)
        self.worker = worker
        self.waiting: list[Completion] = []
        self.changed = threading.Condition()
        self.is_closed = False

    def add(self, completion: Completion) -> None:
        with self.changed:
            self.waiting = [one for one in (*self.waiting, completion) if not one.is_over]
            self.changed.notify()

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify()
        self.join()

    def next_batch(self) -> list[Completion]:
        """The oldest request, with those of its kind."""
        with self.changed:
            self.changed.wait_for(lambda: self.waiting or self.is_closed)
            for _ in range(self.worker.batch_size):
                if len(self.waiting) >= self.worker.batch_size or not self.changed.wait(GATHERING):
                    break
            alive = [one for one in self.waiting if not one.is_over]
            batch = [one for one in alive if one.asked.batch_kind == alive[0].asked.batch_kind]
            batch = batch[: self.worker.batch_size]
            self.waiting = [one for one in alive if one not in batch]
            return batch

    def run(self) -> None:
        while not self.is_closed:
            batch = self.next_batch()
            try:
                self.worker.run(batch)
            except Exception as error:
                logging.getLogger("tokeneng").exception("A batch failed.")
                for one in batch:
                    one.fail(RuntimeError(error))
