"""`tokeneng caption` and `tokeneng check`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..plumbing.files import replace_text
from ..plumbing.replies import read_replies
from ..plumbing.tables import read_text
from .engine import Engine
from .folders import Folder
from .gallery import gallery_path, write_gallery
from .jobs import Job, Task
from .loading import weight_bytes
from .locating import locate, require_self_check
from .rows import Row, RowFile, from_cell

PROMPT = "Describe this image in detail."
IMAGE_COLUMNS = ("image", "file_name", "image_path", "image_name", "file", "path", "image_id", "id")


def find_photos(images: Path) -> tuple[Path, list[str]]:
    """A folder and the images below it, or a list's folder and the paths on its lines."""
    if not images.is_file():
        names = Folder(images).names
    elif images.suffix.lower() in (".txt", ".lst", ""):
        lines = (line.strip().strip('"') for line in read_text(images).split("\n"))
        names = list(dict.fromkeys(filter(None, lines)))
    else:
        raise ValueError(f"{images} is neither a folder nor a .txt file with a path on each line. Check --images.")
    if not names:
        raise ValueError(f"{images} holds no images. Check --images.")
    return images.parent if images.is_file() else images, names


def read_captions(path: Path, images: Path) -> list[Task]:
    folder = Folder(images)
    tasks = []
    for record in read_replies(path, {"image": IMAGE_COLUMNS}):
        name = from_cell(record.text("image"))
        if (found := folder.find(name)) and found.is_relative_to(images):
            name = found.relative_to(images).as_posix()
        tasks.append(Task(name, from_cell(record["answer"]).strip()))
    if not any((images / task.image).is_file() for task in tasks):
        raise FileNotFoundError(f"{images} has none of the images in {path}, such as {tasks[0].image}. Check --images.")
    return tasks


def pick_batch_size(given: int | None, folder: Path) -> int:
    """A large model's cache takes gigabytes for each row."""
    if given is not None:
        return given
    return 16 if weight_bytes(folder) < 2e9 else 8


def write_sidecars(images: Path, rows: Sequence[Row]) -> None:
    for row in rows:
        photo = images / row.image
        if not row.error and photo.is_file() and not os.path.lexists(photo.with_suffix(".txt")):
            replace_text(photo.with_suffix(".txt"), row.text)


def work_through(
    job: Job, tasks: Sequence[Task], output: str | Path, report: str | Path | bool, sidecar: bool = False
) -> dict[str, Any]:
    file = RowFile(Path(output).expanduser())
    page = gallery_path(report, file.path)
    rows = job.run(tasks, file, lambda new: write_sidecars(job.images, new if sidecar else ()))
    if job.engine.processes.rank:
        return {}
    if page:
        write_gallery(page, job.images, rows)
    return {
        "output": str(file.path),
        "rows": len(rows),
        "errors": sum(row.error is not None for row in rows),
        "trimmed": sum(not row.error and row.text != row.untrimmed for row in rows),
        "report": str(page) if page else None,
    }


def caption(
    checkpoint: str | Path,
    images: str | Path,
    output: str | Path,
    *,
    prompt: str = PROMPT,
    max_new_tokens: int = 256,
    sidecar: bool = False,
    report: str | Path | bool = False,
    batch_size: int | None = None,
    longest_edge: int | None = None,
    dtype: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> dict[str, Any]:
    """Write a row for each photograph in a folder or a list. A rerun resumes."""
    if max_new_tokens < 1:
        raise ValueError("max_new_tokens must be at least 1.")
    root, names = find_photos(Path(images).expanduser())
    folder = locate(checkpoint, trust_remote_code, revision)
    job = Job(
        Engine(pick_batch_size(batch_size, folder), longest_edge, device, dtype), folder, root, prompt, max_new_tokens
    )
    return work_through(job, [Task(name) for name in names], output, report, sidecar)


def check(
    checkpoint: str | Path,
    images: str | Path,
    captions: str | Path,
    output: str | Path,
    *,
    report: str | Path | bool = False,
    batch_size: int | None = None,
    longest_edge: int | None = None,
    dtype: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> dict[str, Any]:
    """Write a row for each existing caption, with its things and its trimmed text. A rerun resumes."""
    root = Path(images).expanduser()
    tasks = read_captions(Path(captions).expanduser(), root)
    folder = locate(checkpoint, trust_remote_code, revision)
    require_self_check(folder, checkpoint)
    engine = Engine(pick_batch_size(batch_size, folder), longest_edge, device, dtype)
    job = Job(engine, folder, root, PROMPT, None)
    return work_through(job, tasks, output, report)
