"""Progress on standard error: a bar in a terminal, and plain lines in a pipe or a log."""

import sys
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 10


class Lines:
    """A stream that makes a line of each state that a bar writes."""

    last = ""

    def write(self, text: str) -> None:
        if sys.stderr and (line := text.strip()) and line != self.last:
            print(line, file=sys.stderr, flush=True)
            self.last = line

    def flush(self) -> None:
        pass


class Progress(tqdm):
    def __init__(self, iterable: Any = None, **options: Any) -> None:
        if not (sys.stderr and sys.stderr.isatty()):
            options |= {
                "file": Lines(),
                "position": 0,
                "miniters": 0,
                "mininterval": SECONDS_BETWEEN_LINES,
                "bar_format": "{desc}: {n_fmt} of {total_fmt} after {elapsed}, {remaining} left",
            }
        super().__init__(iterable, **options)


class LateProgress(Progress):
    """For work that is often over at once, and then shows nothing."""

    def __init__(self, iterable: Any = None, **options: Any) -> None:
        super().__init__(iterable, **options | {"delay": 1})


class NoProgress(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)  # The Hub's client names its bars.
        super().__init__(*args, **options | {"disable": True})
