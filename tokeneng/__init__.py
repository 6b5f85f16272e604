"""Bake training-free fixes for hallucination into vision-language checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cards.catalog import describe as list
    from .evaluation.benchmarks import score
    from .evaluation.evaluate import evaluate as eval
    from .evaluation.tuning import tune
    from .exporter.export import export
    from .exporter.push import push
    from .inference.answering import run
    from .inference.captioning import caption, check
    from .inference.inspection import inspect
    from .inference.loading import load
    from .inference.serving import serve
    from .inference.verification import verify

__version__ = "0.1.0"
__all__ = [
    "caption",
    "check",
    "eval",
    "export",
    "inspect",
    "list",
    "load",
    "push",
    "run",
    "score",
    "serve",
    "tune",
    "verify",
]

# Imported on first use, so that a command that needs no torch does not wait for it.
HOMES = {
    "caption": "inference.captioning.caption",
    "check": "inference.captioning.check",
    "eval": "evaluation.evaluate.evaluate",
    "export": "exporter.export.export",
    "inspect": "inference.inspection.inspect",
    "list": "cards.catalog.describe",
    "load": "inference.loading.load",
    "push": "exporter.push.push",
    "run": "inference.answering.run",
    "score": "evaluation.benchmarks.score",
    "serve": "inference.serving.serve",
    "tune": "evaluation.tuning.tune",
    "verify": "inference.verification.verify",
}


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"module 'tokeneng' has no attribute '{name}'")
    module, _, function = HOMES[name].rpartition(".")
    return getattr(import_module(f".{module}", __name__), function)
