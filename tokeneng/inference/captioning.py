"""`tokeneng caption` and `tokeneng check`."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoint.weights import weight_bytes
from ..plumbing.files import replace_text
from ..plumbing.processes import Processes
from ..plumbing.replies import read_replies
from ..plumbing.tables import read_text
from .answering import check_batch_size
from .captioners import Captioner, OnnxCaptioner, TorchCaptioner
from .folders import Folder
from .gallery import gallery_path, write_gallery
from .jobs import Job, Task
from .locating import locate, pick_runtime, require_self_check
from .remote import IN_FLIGHT, Server, ServerCaptioner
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


@dataclass
class Setup:
    """The options that say which model works, and how."""

    checkpoint: str | Path | None
    server: str | None = None
    model: str | None = None
    threshold: float | None = None
    runtime: str | None = None
    batch_size: int | None = None
    longest_edge: int | None = None
    dtype: str | None = None
    device: str | None = None
    trust_remote_code: bool = False
    revision: str | None = None

    def refuse(self, names: Sequence[str], reason: str) -> None:
        if given := [name for name in names if getattr(self, name) is not None]:
            raise ValueError(f"--{given[0]} {reason}. Leave it out.")

    def open(self, prompt: str, tokens: int | None) -> tuple[Captioner, Processes]:
        size = None if self.batch_size is None else check_batch_size(self.batch_size)
        if self.checkpoint is None and self.server and self.model:
            self.refuse(("runtime", "dtype", "device", "revision"), "is for an export, and not for a server")
            server = Server(self.server, self.model)
            remote = ServerCaptioner(server, prompt, tokens, self.threshold, self.longest_edge, size or IN_FLIGHT)
            return remote, Processes("cpu")
        if self.checkpoint is None or self.server:
            raise ValueError("Name either an export, or a --server with its --model.")
        self.refuse(("model", "threshold"), "is for --server, and an export has its own")
        folder = locate(self.checkpoint, self.trust_remote_code, self.revision)
        if tokens is None:
            require_self_check(folder, self.checkpoint)
        if pick_runtime(self.runtime, folder, self.dtype) == "onnx":
            processes = Processes(self.device or "cpu")
            return OnnxCaptioner(folder, prompt, tokens, self.longest_edge, processes.device), processes
        from .engine import Engine

        size = size or (16 if weight_bytes(folder) < 2e9 else 8)  # A large model's cache takes gigabytes for each row.
        engine = Engine(size, self.longest_edge, self.device, self.dtype)
        return TorchCaptioner(engine, folder, prompt, tokens), engine.processes


def write_sidecars(images: Path, rows: Iterable[Row]) -> None:
    for row in rows:
        photo = images / row.image
        try:
            if not row.error and photo.is_file() and not os.path.lexists(photo.with_suffix(".txt")):
                replace_text(photo.with_suffix(".txt"), row.text)
        except OSError as error:
            logging.getLogger("tokeneng").warning("%s gets no sidecar: %s.", row.image, error.strerror)


def work_through(
    job: Job, tasks: Sequence[Task], output: str | Path, report: str | Path | bool, sidecar: bool = False
) -> dict[str, Any]:
    file = RowFile(Path(output).expanduser())
    page = gallery_path(report, file.path)
    job.run(tasks, file, lambda new: write_sidecars(job.images, new if sidecar else ()))
    if job.processes.rank:
        return {}
    if page:
        write_gallery(page, job.images, list(file.rows()))
    counts = Counter(rows=0, errors=0, trimmed=0)
    for row in file.rows():
        counts.update(rows=1, errors=row.error is not None, trimmed=not row.error and row.text != row.untrimmed)
    return {"output": str(file.path), **counts, "report": str(page) if page else None}


def caption(
    checkpoint: str | Path | None = None,
    images: str | Path = "",
    output: str | Path = "",
    *,
    prompt: str = PROMPT,
    max_new_tokens: int = 256,
    sidecar: bool = False,
    report: str | Path | bool = False,
    **setup: Any,
) -> dict[str, Any]:
    """Write a row for each photograph in a folder or a list. A rerun resumes. `setup` takes the fields of `Setup`."""
    if not (images and output and max_new_tokens >= 1):
        raise ValueError("caption needs images, an output, and max_new_tokens of at least 1.")
    root, names = find_photos(Path(images).expanduser())
    job = Job(*Setup(checkpoint, **setup).open(prompt, max_new_tokens), root, prompt, max_new_tokens)
    return work_through(job, [Task(name) for name in names], output, report, sidecar)


def check(
    checkpoint: str | Path | None = None,
    images: str | Path = "",
    captions: str | Path = "",
    output: str | Path = "",
    *,
    report: str | Path | bool = False,
    **setup: Any,
) -> dict[str, Any]:
    """Write a row for each existing caption, with its things and its trimmed text. The rest is as for `caption`."""
    if not (images and captions and output):
        raise ValueError("check needs images, captions and an output.")
    root = Path(images).expanduser()
    tasks = read_captions(Path(captions).expanduser(), root)
    return work_through(Job(*Setup(checkpoint, **setup).open(PROMPT, None), root, PROMPT, None), tasks, output, report)
