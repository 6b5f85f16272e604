"""A checkpoint's own settings for `generate`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

IDLE_AT_ONE = ("encoder_repetition_penalty", "guidance_scale", "num_beam_groups", "typical_p")


def read_generation_config(folder: Path) -> dict[str, Any]:
    """Older checkpoints have no file for them, and keep them in config.json."""
    if (folder / "generation_config.json").exists():
        return json.loads((folder / "generation_config.json").read_bytes())
    config = json.loads((folder / "config.json").read_bytes())
    return config.get("text_config", {}) | {key: value for key, value in config.items() if value is not None}


def first_set(generation: Mapping[str, Any], keys: Iterable[str]) -> str | None:
    """The first of some settings that has any effect."""
    return next((key for key in keys if generation.get(key) and (key not in IDLE_AT_ONE or generation[key] != 1)), None)
