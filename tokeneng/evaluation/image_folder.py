"""Finding the image files that a benchmark's items name."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from PIL import Image

from .benchmarks.objects import image_key

NOT_PHOTOS = {".eps", ".h5", ".hdf", ".mpeg", ".mpg", ".ps"}  # Pillow knows these, but cannot draw them alone.


def folded(name: str) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/").lower())


def list_images(folder: Path) -> list[Path]:
    """The images anywhere below a folder. Hidden files, such as those that macOS adds, are none."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Pass the images' folder as --images.")
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN} - NOT_PHOTOS
    return sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in suffixes and path.is_file())


def find_images(folder: Path, names: Iterable[str]) -> dict[str, Path]:
    """By path, or else by COCO id or file name anywhere below the folder, in any letter case."""
    found = {name: folder / name for name in names}
    if not (lost := [name for name, path in found.items() if not path.is_file()]):
        return found
    index = defaultdict(list)
    for path in list_images(folder):
        for key in {folded(path.name).name, folded(path.name).stem, image_key(path.name).lower()}:
            index[key].append(path)
    missing = []
    for name in lost:
        matches = index.get(folded(name).name) or index.get(image_key(name).lower(), [])
        if len(matches) > 1:
            matches = [
                path for path in matches if set(folded(name).parts[-2:-1]) <= set(folded(str(path)).parts)
            ] or matches
        if len(matches) > 1:
            raise ValueError(f"'{name}' could be {matches[0]} or {matches[1]}. Write its path below {folder}.")
        if matches:
            found[name] = matches[0]
        else:
            missing.append(name)
    if missing:
        raise FileNotFoundError(f"{folder} lacks {len(missing)} of the images, such as '{missing[0]}'. Check --images.")
    return found
