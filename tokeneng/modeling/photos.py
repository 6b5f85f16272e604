"""Opening images as people have them."""

from pathlib import Path

from PIL import Image, ImageOps


def open_photo(source: str | Path | Image.Image) -> Image.Image:
    """An upright RGB image, with anything transparent on white."""
    try:
        image = source if isinstance(source, Image.Image) else Image.open(Path(source).expanduser())
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I") and image.convert("I").getextrema()[1] > 255:  # type: ignore[operator]
            image = image.convert("I").point(lambda value: value / 257)  # Pillow would clip 16 bits to white.
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")
    except FileNotFoundError:
        raise FileNotFoundError(f"The image {source} does not exist. Check its path.") from None
    except Image.DecompressionBombError:
        raise ValueError(f"The image {source} has over 178 million pixels. Scale it down.") from None
    except (OSError, SyntaxError) as error:
        raise ValueError(f"The image {source} cannot be read ({error}). Save it as JPEG, PNG or WebP.") from None
