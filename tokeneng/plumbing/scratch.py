"""Working folders that belong to one process, and that do not outlast it."""

import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

PREFIX = ".tokeneng-scratch-"


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """A scheduler's SIGTERM or a closed terminal would otherwise skip all cleaning up."""
    ending = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main = threading.current_thread() is threading.main_thread()
    taken = [number for number in ending if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold a private folder, which is removed if it is left empty. Raises `Timeout` if another process holds it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = folder / "lock"
    try:
        with exiting_on_signals(), FileLock(lock, blocking=False):
            try:
                yield
            finally:
                with suppress(OSError):  # Only its holder may remove it, or two processes could each lock their own.
                    lock.unlink()
    finally:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty temporary folder. Those that killed processes left beside it are removed."""
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    for abandoned in list(folder.parent.glob(f"{PREFIX}*/files")):
        with suppress(Timeout, OSError), claimed(abandoned.parent):
            shutil.rmtree(abandoned)
    with claimed(folder):
        try:
            (folder / "files").mkdir()
            yield folder / "files"
        finally:
            shutil.rmtree(folder / "files", ignore_errors=True)
