"""When two spellings name the same image."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath


def image_key(name: str) -> str:
    """COCO's id for its file names and numbers; any other name as it is."""
    coco_path = r"(?:.*[/\\])?(?:COCO_[a-z]+\d{4}_|(?<=(?:val|ain|est)20\d\d[/\\]))"
    match = re.fullmatch(rf"(?:{coco_path})?0*(\d+)(?:\.0|(?<=\d{{12}})\.jpg)?", name)
    return match[1] if match else name.removeprefix("./")


def folded(name: str) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/").lower())


def agree(wanted: tuple[str, ...], found: tuple[str, ...]) -> bool:
    """Whether two lists of folders can be the same place: one leaves folders out, or has others before it."""
    remaining = iter(found)
    return all(part in remaining for part in wanted) or wanted[len(wanted) - len(found) :] == found


class ImageNames:
    """Paths, found by name, stem, number or COCO id, in any letter case, and never in another folder."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        """`paths` are relative, each under a key of the caller's."""
        self.index: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
        self.folders: set[str] = set()
        for key, name in paths.items():
            path = folded(name)
            self.folders.update(path.parent.parts)
            for spelling in (path.name, path.stem, image_key(PurePosixPath(name).name).lower(), image_key(path.stem)):
                self.index[spelling][key] = path.parent.parts

    def matches(self, name: str) -> list[str]:
        path = folded(name)
        wanted = path.parent.parts
        namesakes = self.index.get(path.name) or self.index.get(image_key(name).lower(), {})
        fitting = {key: parts for key, parts in namesakes.items() if agree(wanted, parts)}
        if set(wanted[-1:]) & self.folders:  # Its folder is there, so a file outside it is another image.
            fitting = {key: parts for key, parts in fitting.items() if wanted[-1] in parts}
        return [key for key, parts in fitting.items() if parts == wanted] or list(fitting)

    def only_match(self, name: str) -> str | None:
        return found[0] if len(found := self.matches(name)) == 1 else None
