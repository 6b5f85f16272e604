"""Which objects each image holds, from COCO's annotations, a JSON map, or a user's table."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...inference.image_names import image_key
from ...plumbing.tables import Record, pick, plain_name, read_document, read_records
from .base import IMAGE_COLUMN, NO_LABELS

OBJECTS_COLUMN = ("objects", "objects_present", "object", "labels", "classes", "tags", "class", "category", "label")
COLUMNS = {
    "image": IMAGE_COLUMN,
    "objects": OBJECTS_COLUMN,
    "ticked": ("present", "is_present", "visible", "exists"),
    "count": ("count", "confidence", "label"),
}
NOTHING = {"", "none", "nothing", "na", "nan", "null", "empty"}  # How people and pandas write an empty cell.
SPREADSHEET_ERROR = re.compile(r"#(N/A|NAME\?|REF!|VALUE!|DIV/0!|SPILL!)|Err:\d+")
Naming = Callable[[str], list[str]]  # The objects that a reference caption names.
Wanted = Callable[[list[str]], bool] | None  # Whether some of these images are at hand.


def is_present(value: Any) -> bool:
    return str(value).strip().lower() not in NO_LABELS


def split_objects(value: Any, place: str) -> list[str]:
    """From text, a list of names or of detections, or a map from name to count."""
    if isinstance(value, str) and re.fullmatch(r"\s*[\[({].*[\])}]\s*", value, re.DOTALL):  # As Python prints them.
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(re.sub(r"(?<=\w')\s+(?=')", ",", value.strip()))
    if isinstance(value, dict):
        if named := pick(value, {"name": ("name", *OBJECTS_COLUMN)}):
            return split_objects(named["name"], place)
        return [name for name, count in value.items() if count and is_present(count)]
    if isinstance(value, list | tuple | set):
        return [name for item in value for name in split_objects(item, place)]
    names = [name.strip(" \xa0[]{}'\"‘’“”•-") for name in re.split(r"[,;|\n\t，、]", str(value or ""))]
    if bad := [name for name in names if SPREADSHEET_ERROR.fullmatch(name) or re.fullmatch(r"[\d.]+", name)]:
        raise ValueError(f"{place} has '{bad[0]}' in place of an object. Write the object's name.")
    return [name for name in names if plain_name(name) not in NOTHING and not name.lower().startswith("no ")]


def row_objects(row: Record) -> list[str]:
    """A row may give one object, and say beside it that it is absent."""
    value = row.values["objects"] if "objects" in row.values else row["objects"]
    is_ticked = row.values.get("ticked", True) not in ("", None) and is_present(row.values.get("ticked"))
    return split_objects(value, row.place) if is_ticked and is_present(row.values.get("count")) else []


def is_coco(document: dict[str, Any]) -> bool:
    return "annotations" in document and "images" in document


def coco_objects(content: dict[str, Any], naming: Naming) -> Iterator[tuple[str, list[str]]]:
    """Instances count, and so do the objects that reference captions name."""
    classes = {category["id"]: category["name"] for category in content.get("categories", [])}
    yield from ((str(image["id"]), []) for image in content["images"])
    for note in content["annotations"]:
        yield str(note["image_id"]), naming(note["caption"]) if "caption" in note else [classes[note["category_id"]]]


def truth_files(path: Path) -> list[Path]:
    found = sorted([*path.glob("instances*.json"), *path.glob("captions*.json")]) if path.is_dir() else [path]
    if not found:
        raise ValueError(f"{path} holds no instances*.json or captions*.json. Name the truth's file.")
    return found


def whole_document(path: Path) -> dict[str, Any]:
    """A file's content if it is COCO's annotations or a map from image to objects, and not a table."""
    whole = read_document(path)
    rows = [value[0] for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    is_table = pick(whole, COLUMNS) or any("image" in pick(row, COLUMNS) for row in rows)
    return whole if is_coco(whole) or not is_table else {}


def distinct_keys(images: set[str]) -> dict[str, str]:
    """Two names in one file are two images, even if they have one number."""
    counts = Counter(map(image_key, images))
    return {image: image_key(image) if counts[image_key(image)] == 1 else image for image in images}


def read_objects(paths: Sequence[Path], naming: Naming, wanted: Wanted) -> tuple[dict[str, set[str]], dict[str, str]]:
    """Each image's objects and file name, by `image_key`. Of a folder's splits, only the `wanted` ones count."""
    objects: dict[str, set[str]] = defaultdict(set)
    files: dict[str, str] = {}
    for path in (file for one in paths for file in truth_files(one)):
        whole = whole_document(path)
        if is_coco(whole):
            try:
                names = {str(image["id"]): image.get("file_name", str(image["id"])) for image in whole["images"]}
                if wanted and path not in paths and not wanted(list(names.values())):
                    continue
                pairs = list(coco_objects(whole, naming))
            except (KeyError, TypeError, AttributeError) as error:
                raise ValueError(
                    f"{path} is not in COCO's format (at {error}). Use its instances or captions."
                ) from None
            if clash := [key for key, name in names.items() if files.get(key, name) not in (name, key) and name != key]:
                raise ValueError(f"{path} and another file give the id {clash[0]} to different images. Pass only one.")
            files |= {key: name for key, name in names.items() if name != key}
        elif whole:
            pairs = [(image, split_objects(value, f"{path}, at {image},")) for image, value in whole.items()]
        else:
            pairs = [(row.text("image"), row_objects(row)) for row in read_records(path, COLUMNS)]
        keys = distinct_keys({image.removeprefix("./") for image, _ in pairs})
        for image, listed in pairs:
            objects[key := keys[image.removeprefix("./")]].update(listed)
            if image != key:
                files[key] = image
    if not objects:
        raise ValueError(f"{paths[0]} has the objects of none of the images. Check --truth and --images.")
    return objects, files
