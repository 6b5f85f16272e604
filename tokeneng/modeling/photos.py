"""Opening images as people have them."""

import os
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

HEIC_SUFFIXES = {".heic", ".heif"}
LONGEST_RATIO = 100  # Processors enlarge the short side, and the long one with it.
WHITES = (1, 255, 1023, 4095, 16383, 65535)  # Of floats, and of sensors with 8 to 16 bits.


def to_eight_bits(image: Image.Image) -> Image.Image:
    """A deep grey image does not say what white is. It is a usual value if one fits, and else the brightest pixels'."""
    values = np.nan_to_num(np.array(image, np.float32), posinf=0, neginf=0)
    low, high = np.quantile(values, [0.001, 0.999]).tolist()  # Hot and missing pixels do not count.
    white = next((white for white in WHITES if high <= 1.1 * white), 0)  # Filters overshoot a little.
    if white and -0.1 * high <= low and (high > white / 5 or low == high):
        low, high = 0, white
    values = (values - low) * (255 / ((high - low) or 1))
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


def brighten_deep_colour(image: Image.Image) -> Image.Image:
    """Of 16 bits for each colour Pillow keeps the top 8, which a sensor with 10 to 14 bits leaves nearly black."""
    white = next(white for white in (3, 15, 63, 255) if np.array(image).max() <= white)
    return image.point(lambda value: value * 255 // white)


def read_photo(image: Image.Image) -> Image.Image:
    if max(image.size) > LONGEST_RATIO * min(image.size):
        width, height = image.size
        raise ValueError(f"at {width}x{height}, one side is over {LONGEST_RATIO} times the other")
    has_deep_colour = image.mode == "RGB" and ";16" in str(getattr(image, "tile", ""))
    image.load()
    with suppress(SyntaxError, struct.error):  # Damaged EXIF data does not spoil the pixels.
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = to_eight_bits(image)
    elif has_deep_colour:
        image = brighten_deep_colour(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # Comments and places must not reach a report.
    return image


def allow_heic(path: Path) -> None:
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise ValueError(f"{path} needs a reader for HEIC. Run: pip install pillow-heif") from None
    register_heif_opener()


def open_photo(source: str | Path | Image.Image, smallest: int | None = None) -> Image.Image:
    """An upright RGB image, with anything transparent on white. A JPEG may shrink to `smallest` pixels, for speed."""
    if not isinstance(source, Image.Image) and Path(source).suffix.lower() in HEIC_SUFFIXES:
        allow_heic(Path(source))
    try:
        if isinstance(source, Image.Image):
            return read_photo(source)
        with Image.open(os.path.expanduser(source)) as image:  # noqa: PTH111 - Path's raises for ~draft.jpg.
            if smallest:
                image.draft(None, (smallest, smallest))
            return read_photo(image)
    except FileNotFoundError:
        raise FileNotFoundError(f"The image {source} does not exist. Check its path.") from None
    except Image.DecompressionBombError:
        raise ValueError(f"The image {source} has over 178 million pixels. Scale it down.") from None
    except (OSError, SyntaxError, ValueError, struct.error) as error:
        raise ValueError(f"The image {source} cannot be read ({error}). Use a whole JPEG, PNG or WebP photo.") from None
