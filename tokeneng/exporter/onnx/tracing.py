"""Turning the PyTorch maths in modeling/ into ONNX."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx
import torch
from onnx import helper
from onnxscript.function_libs.torch_lib.ops.core import aten_sort

from .graph import DOMAIN, OPSET, OPSETS


class Traced(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], owner: torch.nn.Module | None) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


def stable_sort(values: Any, stable: bool = False, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK always breaks ties by index."""
    return aten_sort(values, dim, descending)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """The exporter warns of packages and deprecations that concern neither us nor the user."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def trace(
    function: Callable[..., Any],
    inputs: Mapping[str, tuple[torch.Tensor, Sequence[int]]],
    outputs: Sequence[str],
    owner: Any = None,
) -> Any:
    """An `onnx_ir.Model`. Each input is an example and its axes of free size; `owner` holds any weights."""
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _, axes in inputs.values())
    with quiet(), torch.no_grad():
        program = torch.onnx.export(
            Traced(function, owner).eval(),
            tuple(example for example, _ in inputs.values()),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=(shapes,),
            opset_version=OPSET,
            custom_translation_table={torch.ops.aten.sort.stable: stable_sort},
            optimize=owner is None,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model


def plain_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes without their stack traces, which name this machine's paths."""
    for node in graph.node:
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    return list(graph.node)


def custom_op(
    name: str,
    function: Callable[..., Any],
    inputs: Mapping[str, tuple[torch.Tensor, Sequence[int]]],
    outputs: Sequence[str],
) -> onnx.FunctionProto:
    """A tensor function as an op of ours, whose body is made of standard ops."""
    from onnxscript import ir

    graph = ir.to_proto(trace(function, inputs, outputs)).graph
    constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
    return helper.make_function(DOMAIN, name, list(inputs), outputs, constants + plain_nodes(graph), OPSETS[:1])
