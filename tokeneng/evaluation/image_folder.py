"""Finding the image files that a benchmark's items name."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ..inference.folders import Folder
from ..inference.image_names import folded
from ..modeling.photos import open_photo
from ..plumbing.progress import LateProgress
from .benchmarks.base import Item


class ImageFolder(Folder):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.files: dict[str, Path] = {}  # The images in use, by names that reveal nothing outside the folder.
        self.unreadable: list[str] = []

    def has_any(self, names: Iterable[str]) -> bool:
        return any(map(self.index.matches, names))

    def short_name(self, name: str, path: Path) -> str:
        """An absolute path stays on this machine."""
        parts = folded(name).parts
        if not (parts[0] in ("/", "//", "~", "..") or parts[0].endswith(":")):
            return name
        inside = path.absolute().is_relative_to(self.folder.absolute())
        return (path.absolute().relative_to(self.folder.absolute()) if inside else Path(*path.parts[-2:])).as_posix()

    def locate(self, names: Sequence[str], once: bool) -> dict[str, Path]:
        found = {name: path for name in names if (path := self.find(name))}
        if missing := [name for name in names if name not in found]:
            raise FileNotFoundError(
                f"{self.folder} lacks {len(missing)} of the images, such as '{missing[0]}'. Check --images."
            )
        owners: dict[Path, str] = {}
        for name, path in found.items():
            other = owners.setdefault(path, name)
            folders = {folded(one).parent.name for one in (name, other)} - {""}
            if other != name and (once or len(folders) > 1):
                raise ValueError(f"'{other}' and '{name}' both lead to {path}. Give each image one name in the truth.")
        return found

    def attach(self, items: Sequence[Item], once: bool = False) -> list[Item]:
        """The items whose images can be read. With `once`, an image has one item, so two names for it are an error."""
        found = self.locate(list(dict.fromkeys(item.image for item in items)), once)
        short = {name: self.short_name(name, path) for name, path in found.items()}
        if len(set(short.values())) < len(short):
            short = {name: f"{number}/{short[name]}" for number, name in enumerate(short, 1)}
        errors = read_errors(found)
        if len(errors) == len(found):
            raise ValueError(next(iter(errors.values()), f"{self.folder} holds no images. Check --images."))
        for error in errors.values():
            logging.getLogger("tokeneng").warning("%s It is left out.", error)
        self.unreadable = [short[name] for name in errors]
        self.files = {short[name]: path for name, path in found.items() if name not in errors}
        return [replace(item, image=short[item.image]) for item in items if item.image not in errors]


def read_errors(files: Mapping[str, Path]) -> dict[str, str]:
    """Each unreadable image's error. Knowing them first keeps every run on the same images."""

    def error_of(path: Path) -> str | None:
        try:
            open_photo(path, smallest=64)
        except (ValueError, OSError) as error:
            return str(error)
        return None

    with ThreadPoolExecutor(4) as pool:
        errors = LateProgress(pool.map(error_of, files.values()), desc="Reading images", total=len(files))
        return {name: error for name, error in zip(files, errors, strict=True) if error}
