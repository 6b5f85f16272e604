"""Making an export appear whole or not at all, in a folder that stays its owner's."""

import errno
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from ..checkpoint.manifest import MANIFEST, Manifest
from ..plumbing.scratch import claimed
from ..plumbing.transfer import share_file
from .processing import LOADABLE

WORK = ".tokeneng-partial"
BARE = {WORK, ".git", ".gitattributes", ".DS_Store", "lost+found"}  # What a new clone or volume holds.


def check_output(output: Path, force: bool) -> None:
    is_export = (output / MANIFEST).is_file()
    if is_export and not force:
        raise FileExistsError(f"{output} already exists. Pass --force to replace it, or choose another --output.")
    if is_export:
        Manifest.read(output)
    elif output.is_file() or output.exists() and {path.name for path in output.iterdir()} - BARE:
        raise FileExistsError(f"{output} already exists and is not a tokeneng export. Choose another --output.")


def is_mount_point(folder: Path) -> bool:
    """`ismount` misses a bind mount within one file system, which Linux reveals before it looks for a file to move."""
    try:
        (folder / f"{WORK}-probe").rename(folder.parent / f"{WORK}-probe")
    except OSError as error:
        return error.errno == errno.EXDEV or os.path.ismount(folder)
    return False


def work_folder(output: Path) -> Path:
    """Beside the output, unless files cannot be written there or moved from there."""
    if output.is_dir() and (is_mount_point(output) or not os.access(output.parent, os.W_OK)):
        return output / WORK
    return output.with_name(f".{output.name}{WORK}")


def files_below(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def keep_owners_changes(old: Path, new: Path) -> None:
    """Give new files the modes of the old, and keep under other names the files that the owner edited."""
    earlier = Manifest.read(old) if (old / MANIFEST).exists() else None
    listed = earlier.files if earlier else {}

    def is_carried(name: str) -> bool:
        return (new / name).exists() and (new / name).samefile(old / name)

    names = {path.name for path in old.iterdir()} | {name for name in files_below(new) if (old / name).exists()}
    for name in sorted(names - {*listed, MANIFEST}):
        if ((new / name).is_file() or LOADABLE.fullmatch(name)) and not is_carried(name):
            raise FileExistsError(f"{old / name} is not tokeneng's, and would clash with the new export. Move it away.")
    for name in files_below(new):
        if (old / name).exists() and (new / name).stat().st_nlink == 1:  # A link's mode is its source's too.
            shutil.copymode(old / name, new / name)
    present = [name for name in listed if (old / name).is_file() and not is_carried(name)]
    changed = earlier.changed(old, present) if earlier else []
    if earlier and earlier.source.get("only_copy"):
        changed = sorted({*changed, *(name for name in present if ".safetensors" in name)})
    stamps = [(name, (old / name).stat().st_size, (old / name).stat().st_mtime_ns) for name in changed]
    folder = f"edited-{hashlib.sha256(repr(stamps).encode()).hexdigest()[:8]}"
    for name in changed:
        kept = Path(folder, name)
        share_file(old / name, new / kept)
        logging.getLogger("tokeneng").warning("Your edited %s is kept as %s.", name, kept)


def install(ready: Path, output: Path) -> None:
    """Move a finished export in. Nothing loads until config.json is back, and running this again completes it."""
    if not (ready / MANIFEST).exists():
        return
    if not output.exists():
        ready.rename(output)
        return
    if (ready / "config.json").exists():
        (output / "config.json").unlink(missing_ok=True)
    if (output / MANIFEST).exists():
        for name in Manifest.read(output).files.keys() - Manifest.read(ready).files.keys():
            (output / name).unlink(missing_ok=True)
    for name in sorted(files_below(ready), key=lambda name: (name == MANIFEST, name == "config.json")):
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (ready / name).replace(output / name)


def finish(ready: Path, output: Path) -> None:
    try:
        install(ready, output)
    except KeyboardInterrupt, SystemExit:
        finish(ready, output)
        raise
    shutil.rmtree(ready, ignore_errors=True)


@contextmanager
def staged(output: Path, sources: Sequence[Path], force: bool) -> Iterator[Path]:
    """A hidden folder whose files become `output`'s on success. A rerun clears or completes what a killed run left."""
    if any(output.is_relative_to(source) or source.is_relative_to(output) for source in sources):
        raise ValueError(f"The output {output} is the source, or one holds the other. Choose another --output.")
    work = work_folder(output)
    new = work / "new"
    ready = work / "ready"
    with ExitStack() as stack:
        for parent in reversed([parent for parent in output.parents if not parent.exists()]):
            stack.callback(remove_if_empty, parent)
        try:
            stack.enter_context(claimed(work))
        except Timeout:
            raise FileExistsError(
                f"Another export is writing {output}. Wait for it, or choose another --output."
            ) from None
        stack.callback(shutil.rmtree, new, ignore_errors=True)
        stack.enter_context(explaining_full_disk(output))
        finish(ready, output)
        shutil.rmtree(new, ignore_errors=True)
        check_output(output, force)
        new.mkdir()
        yield new
        check_output(output, force)
        if output.exists():
            keep_owners_changes(output, new)
        new.rename(ready)
        finish(ready, output)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def explaining_full_disk(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"No space left for {output}: the disk is full. Free some, or use --link or another --output."
        ) from None
