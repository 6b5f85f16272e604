"""Which objects each image holds, from COCO's annotations, a JSON map, or a user's table."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..tables import is_json, parse_json, pick, read_records, read_text
from .base import IMAGE_COLUMN
from .mentions import Lexicon

COLUMNS = {"image": IMAGE_COLUMN, "objects": ("objects", "objects_present", "object", "labels", "classes", "tags")}


def image_key(name: str) -> str:
    """COCO's id for its file names and numbers; any other name as it is."""
    match = re.fullmatch(r"(?:COCO_[a-z]+\d{4}_)?0*(\d+)(?:\.0|(?<=\d{12})\.jpg)?", name)
    return match[1] if match else name


def split_objects(value: Any) -> list[str]:
    if isinstance(value, list):
        return [str(name) for name in value]
    return [name.strip(" []'\"") for name in re.split(r"[,;|\n]", str(value or ""))]


def coco_objects(content: dict[str, Any], lexicon: Lexicon) -> Iterator[tuple[str, list[str]]]:
    """Instances count, and so do the objects that reference captions name."""
    classes = {category["id"]: category["name"] for category in content.get("categories", [])}
    yield from ((str(image["id"]), []) for image in content.get("images", []))
    for note in content["annotations"]:
        named = (
            [m.name for m in lexicon.read(note["caption"])[0]] if "caption" in note else [classes[note["category_id"]]]
        )
        yield str(note["image_id"]), named


def truth_files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        found = sorted([*path.glob("instances*.json"), *path.glob("captions*.json")]) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"{path} holds no instances*.json or captions*.json. Name the truth's file.")
        files += found
    return files


def whole_document(path: Path) -> dict[str, Any]:
    """A file's content if it is COCO's annotations or a map from image to objects, and not a table."""
    values = parse_json(path, text) if is_json(text := read_text(path)) else []
    whole = values[0][1] if len(values) == 1 and isinstance(values[0][1], dict) else {}
    wraps_rows = any(isinstance(value, list) and value and isinstance(value[0], dict) for value in whole.values())
    return whole if "annotations" in whole and "images" in whole or not (wraps_rows or pick(whole, COLUMNS)) else {}


def read_objects(paths: Sequence[Path], lexicon: Lexicon) -> tuple[dict[str, frozenset[str]], dict[str, str]]:
    """Each image's objects, and the file names that COCO's annotations give, both by `image_key`."""
    objects: dict[str, set[str]] = defaultdict(set)
    files: dict[str, str] = {}
    for path in truth_files(paths):
        whole = whole_document(path)
        if "annotations" in whole and "images" in whole:
            try:
                pairs = list(coco_objects(whole, lexicon))
                files |= {str(image["id"]): image["file_name"] for image in whole["images"] if "file_name" in image}
            except (KeyError, TypeError) as error:
                raise ValueError(
                    f"{path} is not in COCO's format (at {error}). Use its instances or captions."
                ) from None
        elif whole:
            pairs = [(image, split_objects(names)) for image, names in whole.items()]
        else:
            pairs = [(row.text("image"), split_objects(row["objects"])) for row in read_records(path, COLUMNS)]
        for image, names in pairs:
            objects[image_key(image)].update(names)
            if not image.isdigit():
                files[image_key(image)] = image
    return {image: lexicon.canonical(sorted(names)) for image, names in objects.items()}, files
