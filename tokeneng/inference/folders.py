"""The images below a folder, and finding one by its name."""

from functools import cached_property
from pathlib import Path

from PIL import Image

from ..modeling.photos import HEIC_SUFFIXES
from .image_names import ImageNames

NOT_PHOTOS = {".eps", ".h5", ".hdf", ".mpeg", ".mpg", ".ps"}  # Pillow knows these, but cannot draw them alone.


def list_images(folder: Path) -> list[Path]:
    """The images anywhere below a folder. Hidden files, such as those that macOS adds, are none."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Pass the images' folder as --images.")
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN} - NOT_PHOTOS
    suffixes |= HEIC_SUFFIXES  # Listed even without their reader, so that none is passed over in silence.
    return sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in suffixes and path.is_file())


class Folder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def names(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in list_images(self.folder)]

    @cached_property
    def index(self) -> ImageNames:
        return ImageNames({name: name for name in self.names})

    def find(self, name: str) -> Path | None:
        if (self.folder / name).is_file():
            return self.folder / name
        if len(matches := self.index.matches(name)) > 1:
            raise ValueError(f"'{name}' could be {matches[0]} or {matches[1]}. Write its path below {self.folder}.")
        return self.folder / matches[0] if matches else None
