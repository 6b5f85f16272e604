"""Copying and hashing large files side by side, in constant memory."""

import contextlib
import errno
import hashlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from .progress import LateProgress

Advance = Callable[[int], None]


def copy_file(source: Path, target: Path, advance: Advance) -> None:
    """`copy_file_range` clones where the file system can, and otherwise copies inside the kernel."""
    with contextlib.suppress(AttributeError, OSError), source.open("rb") as reader, target.open("wb") as writer:
        while count := os.copy_file_range(reader.fileno(), writer.fileno(), 1 << 26):
            advance(count)
    if not target.exists() or target.stat().st_size != source.stat().st_size:
        shutil.copyfile(source, target)  # Between file systems, and beyond Linux.
        advance(source.stat().st_size)


def hash_file(path: Path, advance: Advance) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(1 << 19))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
            advance(count)
    return digest.hexdigest()


@contextlib.contextmanager
def workers(title: str, total: int) -> Iterator[tuple[ThreadPoolExecutor, Advance]]:
    """Threads with one progress bar. An error or Ctrl-C stops them at their next chunk."""
    stopped = threading.Event()

    def advance(count: int) -> None:
        if stopped.is_set():
            raise KeyboardInterrupt
        bar.update(count)

    with (
        LateProgress(desc=title, total=total, unit="B", unit_scale=True) as bar,
        ThreadPoolExecutor(8) as pool,
    ):
        try:
            yield pool, advance
        finally:
            stopped.set()


def copy_and_hash(copies: Mapping[Path, Path], hashed: Sequence[Path]) -> dict[Path, str]:
    """Copy each source to its target, and return the digests of the `hashed` files."""
    total = sum(path.stat().st_size for path in (*copies, *hashed))
    with workers("Copying" if copies else "Hashing", total) as (pool, advance):
        jobs: list[Future[Any]] = []
        digests = {}
        for path in dict.fromkeys([*copies, *hashed]):  # A file's two jobs run together, and share its read from disk.
            if path in copies:
                jobs.append(pool.submit(copy_file, path, copies[path], advance))
            if path in hashed:
                digests[path] = pool.submit(hash_file, path, advance)
        for job in as_completed([*jobs, *digests.values()]):
            job.result()
    return {path: job.result() for path, job in digests.items()}


def link_file(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source.resolve())
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.ENOTSUP):
            raise
        raise OSError(
            f"{source.name} cannot be hard-linked here. Export to its file system, or leave out --link."
        ) from None


def share_file(source: Path, target: Path) -> None:
    """A hard link, or where there can be none a copy."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        link_file(source, target)
    except OSError:
        shutil.copy(source, target)
