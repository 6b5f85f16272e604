"""Letting a method see or change what enters each decoder layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..attention import Step

LayerInputs = tuple[tuple[Tensor], dict[str, Any]]


@dataclass
class WatchedStep(Step):
    enter: Callable[[int, Tensor, dict[str, Any]], LayerInputs | None] | None = None


def enter_layer(index: int, _: nn.Module, args: tuple[Tensor], kwargs: dict[str, Any]) -> LayerInputs | None:
    enter = getattr(kwargs.get("step"), "enter", None)
    return None if enter is None else enter(index, args[0], kwargs)


def watch_layers(layers: nn.ModuleList) -> None:
    for index, layer in enumerate(layers):
        layer.register_forward_pre_hook(partial(enter_layer, index), with_kwargs=True)
