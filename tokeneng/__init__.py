"""Bake training-free fixes for hallucination into vision-language checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .answering import run
    from .catalog import describe as list
    from .exporter.export import export
    from .loading import load
    from .verification import verify

__version__ = "0.1.0"
__all__ = ["export", "list", "load", "run", "verify"]

# Imported on first use, so that a command that needs no torch does not wait for it.
HOMES = {
    "export": "exporter.export.export",
    "list": "catalog.describe",
    "load": "loading.load",
    "run": "answering.run",
    "verify": "verification.verify",
}


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module 'tokeneng' has no attribute '{name}'")
    module, _, function = HOMES[name].rpartition(".")
    return getattr(import_module(f".{module}", __name__), function)
