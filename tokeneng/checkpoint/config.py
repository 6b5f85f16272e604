"""An export's config.json, beside its base model's."""

from pathlib import Path
from typing import Any

from ..plumbing.files import read_json


def model_type(method: str, family: str) -> str:
    return f"{method.replace('+', '_')}_{family}"


def without_mitigation(config: dict[str, Any]) -> dict[str, Any]:
    """An export's config as its base model has it. Exports of version 0.1.0 may hold a `vocabulary`."""
    if not isinstance(config["mitigation"], dict):
        raise ValueError("`mitigation` in config.json must hold the method and its settings. Export the base again.")
    prefix = model_type(str(config["mitigation"].get("method", "")), "")
    base = {k: v for k, v in config.items() if k not in ("architectures", "auto_map", "mitigation", "vocabulary")}
    return base | {"model_type": str(config.get("model_type")).removeprefix(prefix)}


def exported_settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / "config.json")["mitigation"]


def base_config(folder: Path) -> dict[str, Any]:
    return without_mitigation(read_json(folder / "config.json"))
