"""The methods, families and known models. A new package in modeling/ is found without being listed."""

import pkgutil
import tomllib
from dataclasses import fields
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from .modeling import families, methods
from .modeling.layout import Layout
from .modeling.settings import Settings, unknown

CARDS = Path(__file__).parent / "cards"
METHODS = [module.name for module in pkgutil.iter_modules(methods.__path__)]
FAMILIES = [module.name for module in pkgutil.iter_modules(families.__path__)]


def method_name(name: str) -> str:
    if name.lower() not in METHODS:
        raise ValueError(unknown("method", name, METHODS))
    return name.lower()


def settings_class(method: str) -> type[Settings]:
    members = vars(import_module(f"{methods.__name__}.{method}.settings")).values()
    return next(member for member in members if getattr(member, "method", None) == method)


def layout(family: str) -> Layout:
    return import_module(f"{families.__name__}.{family}.layout").LAYOUT


@cache
def method_facts(method: str) -> dict[str, Any]:
    """A method's presets, formats and card text."""
    return tomllib.loads((CARDS / "methods" / f"{method}.toml").read_text(encoding="utf-8"))


@cache
def known_models() -> dict[str, dict[str, Any]]:
    """By alias."""
    return tomllib.loads((CARDS / "models.toml").read_text(encoding="utf-8"))


def refusal(method: str, family: str, format: str) -> str | None:
    """Why a combination cannot be exported, with the nearest one that can."""
    refused = layout(family).refused
    if method in refused:
        return f"{method} does not work on {family}: {refused[method]}"
    if format in refused:
        return f"{family} has no {format} export: {refused[format]}"
    if format not in method_facts(method)["formats"]:
        others = ", ".join(name for name in METHODS if format in method_facts(name)["formats"])
        return f"{method} has no {format} export: only {others} have graphs. Use one of those, or --format torch."
    return None


def describe() -> dict[str, Any]:
    """The known models, the methods with their settings, and the formats in which each pair exports."""
    return {
        "models": {alias: {key: model[key] for key in ("repo", "family")} for alias, model in known_models().items()},
        "methods": {
            method: {
                "title": method_facts(method)["title"],
                "summary": method_facts(method)["summary"],
                "settings": {
                    item.name: {"default": item.default, "doc": item.metadata["doc"]}
                    for item in fields(settings_class(method))
                },
            }
            for method in METHODS
        },
        "pairs": {
            family: {m: [f for f in method_facts(m)["formats"] if not refusal(m, family, f)] for m in METHODS}
            for family in FAMILIES
        },
    }
