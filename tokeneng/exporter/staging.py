"""Making an output folder appear whole or not at all."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from .manifest import MANIFEST, Manifest
from .processing import LOADABLE
from .transfer import hash_file


def check_output(output: Path, source: Path | None, force: bool) -> None:
    if source and (output.is_relative_to(source) or source.is_relative_to(output)):
        raise ValueError(f"The output {output} is the source, or one holds the other. Choose another --output.")
    if Path.cwd().is_relative_to(output):
        raise ValueError(f"The output {output} holds the working directory. Choose another --output.")
    if output.is_file() or output.exists() and any(output.iterdir()):
        if not (output / MANIFEST).is_file():
            raise FileExistsError(f"{output} already exists and is not a tokeneng export. Choose another --output.")
        if not force:
            raise FileExistsError(f"{output} already exists. Pass --force to replace it, or choose another --output.")
        Manifest.read(output)


def keep_owners_files(old: Path, new: Path) -> None:
    """Carry over what the owner added to an earlier export, and under new names the small files that they edited."""
    listed = Manifest.read(old).files
    for path in [path for path in old.rglob("*") if path.is_symlink() or not path.is_dir()]:
        name = path.relative_to(old).as_posix()
        if name in listed and path.suffix not in (".safetensors", ".data"):
            if (digest := hash_file(path, lambda _: None)) == listed[name]["sha256"]:
                continue
            name = f"edited-{digest[:8]}/{name}"
        elif name in listed or name == MANIFEST or "__pycache__" in path.parts:
            continue
        elif (new / name).exists() or LOADABLE.fullmatch(name):
            raise FileExistsError(f"{path} is not tokeneng's, and would clash with the new export. Move it away.")
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, new / name, follow_symlinks=False)


@contextmanager
def staged(output: Path, force: bool) -> Iterator[Path]:
    """A hidden folder that becomes `output` on success. A rerun clears whatever a killed run left."""
    work = output.with_name(f".{output.name}.tokeneng-partial")
    new, old, lock = work / "new", work / "old", FileLock(work / "lock")
    created = [parent for parent in output.parents if not parent.exists()]

    def restore() -> None:
        if old.exists() and not output.exists():
            old.rename(output)

    try:
        work.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another export is writing {output}. Wait for it, or choose another --output.") from None
    try:
        restore()
        for stale in (new, old):
            shutil.rmtree(stale, ignore_errors=True)
        check_output(output, None, force)
        new.mkdir()
        yield new
        check_output(output, None, force)
        if (output / MANIFEST).exists():
            keep_owners_files(output, new)
        if output.exists():
            output.rename(old)
        new.rename(output)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(
                f"No space left for {output}: the disk is full. Free some, or use --link or another --output."
            ) from None
        raise
    finally:
        restore()
        lock.release()
        shutil.rmtree(work, ignore_errors=True)
        for parent in created:
            if not any(parent.iterdir()):
                parent.rmdir()
