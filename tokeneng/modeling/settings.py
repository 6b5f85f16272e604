"""A method's settings, validated by the same code at export and at load."""

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple


class Depth(NamedTuple):
    """How many layers the decoder and the vision tower have."""

    decoder: int
    vision: int


def setting(default: Any, kind: type, doc: str, low: float = 0, high: float = math.inf) -> Any:
    """Declare a setting. Numbers lie in [low, high], and only a default of None allows None."""
    return field(default=default, metadata={"kind": kind, "doc": doc, "low": low, "high": high})


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    """The message for a name that is none of the choices."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return f"Unknown {what} '{name}'.{hint} Choose from: {', '.join(choices)}."


def check_value(name: str, value: Any, rule: Mapping[str, Any]) -> None:
    kind, low, high = rule["kind"], rule["low"], rule["high"]
    bounds = "" if low == -math.inf else f" of at least {low}" if high == math.inf else f" from {low} to {high}"
    if kind is bool:
        valid, wanted = type(value) is bool, "true or false"
    elif kind is list:
        valid = type(value) in (list, tuple) and bool(value) and all(type(v) is int and low <= v for v in value)
        wanted = f"a list of whole numbers{bounds}"
    else:
        valid = type(value) is not bool and isinstance(value, (int, kind))
        valid = valid and max(low, -(2**53)) <= value <= min(high, 2**53)
        wanted = f"a {'whole' if kind is int else 'finite'} number{bounds}"
    if not valid:
        raise ValueError(f"Setting '{name}' must be {wanted}, not {value!r}.")


def check_layer(name: str, value: int, stop: int, part: str = "decoder") -> None:
    if value >= stop:
        raise ValueError(f"Setting '{name}' must be at most {stop - 1} for this model's {part}, not {value}.")


@dataclass(frozen=True)
class Settings:
    """What config.json holds under `mitigation`."""

    method: ClassVar[str] = "none"
    checks: ClassVar[bool] = False  # Whether the self-check follows the method.

    @classmethod
    def parse(cls, values: Mapping[str, Any], depth: Depth) -> "Settings":
        values, known = dict(values), {item.name: item for item in fields(cls)}
        if (method := values.pop("method", cls.method)) != cls.method:
            raise ValueError(f"This checkpoint holds '{cls.method}'. For '{method}', export the base model again.")
        for name, value in values.items():
            if name not in known:
                raise ValueError(unknown(f"{cls.method} setting", name, known))
            if value is not None or known[name].default is not None:
                check_value(name, value, known[name].metadata)
        settings = cls(**values)
        settings.check(depth)
        return settings

    def check(self, depth: Depth) -> None:
        """Raise ValueError where a setting does not fit the model."""


@dataclass(frozen=True)
class GuardedSettings(Settings):
    """For a method that changes the choice of each token, and so can make a model loop."""

    stop_on_repeat: bool = setting(True, bool, "end an answer that has begun to repeat itself")
