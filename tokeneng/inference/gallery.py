"""One HTML page of photographs and their captions, the least certain first."""

import base64
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from ..modeling.photos import open_photo
from ..plumbing.files import replace_text
from .answering import Answer
from .reviews import stretches
from .rows import Row

SHOWN = 500  # About 15 MB.
MARK = b'<meta name="generator" content="tokeneng">'


def render_page(template: Path, **values: object) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(template.read_text(encoding="utf-8")).render(values)


def thumbnail(path: Path) -> str:
    image, buffer = open_photo(path, smallest=420), io.BytesIO()
    image.thumbnail((420, 420))
    image.save(buffer, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def gallery_path(report: str | Path | bool, output: Path) -> Path | None:
    if not report:
        return None
    path = output.with_suffix(".html") if report is True else Path(report).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{path} is not a page's name. End --report with .html.")
    if path.exists() and MARK not in path.read_bytes():
        raise FileExistsError(f"{path} exists, and is not a report of captions. Give --report another name.")
    return path


def passages(row: Row) -> Iterator[tuple[str, bool]]:
    """The untrimmed text in pieces, each with whether it was cut."""
    position = 0
    for start, end, is_cut in stretches(Answer(row.text, [], "end", untrimmed=row.untrimmed)):
        yield row.untrimmed[position:start], False
        yield row.untrimmed[start:end], is_cut
        position = end


def write_gallery(path: Path, images: Path, rows: Sequence[Row]) -> None:
    def picture(row: Row) -> str:
        try:
            return thumbnail(images / row.image)
        except ValueError, OSError:  # It has moved since its row was written.
            return ""

    captioned = [row for row in rows if not row.error]
    captioned.sort(key=lambda row: min((thing["confidence"] for thing in row.things), default=2))
    page = render_page(
        Path(__file__).with_name("gallery.html"),
        count=len(captioned),
        trimmed=sum(row.text != row.untrimmed for row in captioned),
        shown=[(row, picture(row), passages(row)) for row in captioned[:SHOWN]],
        failed=[row for row in rows if row.error],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_text(path, page)
