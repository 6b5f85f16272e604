"""The methods, families and known models. A new package in modeling/ is found without being listed."""

import pkgutil
import tomllib
from dataclasses import fields
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from ..modeling import families, methods
from ..modeling.check.settings import followed_by_check
from ..modeling.layout import Layout
from ..modeling.settings import Settings, unknown

CARDS = Path(__file__).parent
CHECK = "check"
METHODS = [CHECK, *(module.name for module in pkgutil.iter_modules(methods.__path__))]
FAMILIES = [module.name for module in pkgutil.iter_modules(families.__path__)]


def method_name(name: str) -> str:
    """One method, or one with `+check` after it."""
    parts = [part.strip() for part in name.lower().split("+")]
    for part in parts:
        if part not in METHODS:
            raise ValueError(unknown("method", part, METHODS))
    if len(parts) > 1 and (parts[0] == CHECK or parts[1:] != [CHECK]):
        raise ValueError(f"'{name}' is no method: only check can follow another. Write it as in paint+check.")
    return "+".join(parts)


def first_method(method: str) -> str | None:
    """The method that acts while an answer is written. The self-check alone has none."""
    return None if method == CHECK else method.partition("+")[0]


def checks(method: str) -> bool:
    return settings_class(method).checks


@cache
def settings_class(method: str) -> type[Settings]:
    if (first := first_method(method)) != method:
        return followed_by_check(settings_class(first) if first else Settings)
    members = vars(import_module(f"{methods.__name__}.{method}.settings")).values()
    return next(member for member in members if getattr(member, "method", None) == method)


def layout(family: str) -> Layout:
    return import_module(f"{families.__name__}.{family}.layout").LAYOUT


def pair_facts(first: dict[str, Any], check: dict[str, Any]) -> dict[str, Any]:
    return first | {
        "title": f"{first['title']} and {check['title']}",
        "summary": f"{first['summary']}. Then it {check['summary']}",
        "formats": [name for name in first["formats"] if name in check["formats"]],
        "checked": f"{first['title']}: {first['checked']}\n\nThe self-check: {check['checked']}",
        "differences": first["differences"] + check["differences"],
        "citations": first["citations"] + check["citations"],
    }


@cache
def method_facts(method: str) -> dict[str, Any]:
    """A method's presets, formats and card text."""
    if "+" in method:
        return pair_facts(*map(method_facts, method.split("+")))
    return tomllib.loads((CARDS / "methods" / f"{method}.toml").read_text(encoding="utf-8"))


@cache
def known_models() -> dict[str, dict[str, Any]]:
    """By alias."""
    return tomllib.loads((CARDS / "models.toml").read_text(encoding="utf-8"))


def refusal(method: str, family: str, format: str) -> str | None:
    """Why a combination cannot be exported, with the nearest one that can."""
    refused = layout(family).refused
    if (first := first_method(method) or method) in refused:
        return f"{first} does not work on {family}: {refused[first]}"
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
