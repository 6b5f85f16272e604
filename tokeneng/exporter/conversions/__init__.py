"""Sources in their authors' own layouts, which transformers cannot load as they are."""

from pathlib import Path
from typing import Any

from .base import Conversion
from .mplug_owl2 import MplugOwl2
from .original_llava import OriginalLlava


def find_conversion(config: dict[str, Any], folder: Path | None) -> Conversion | None:
    return next((kind(config, folder) for kind in (OriginalLlava, MplugOwl2) if kind.applies(config)), None)
