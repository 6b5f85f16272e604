"""A small builder of ONNX graphs."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

DOMAIN = "ai.tokeneng"
OPSET = 24
OPSETS = [helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1), helper.make_opsetid(DOMAIN, 1)]
BOOL, FLOAT, INT32, INT64 = TensorProto.BOOL, TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64
Shape = Sequence[int | str | None]


class Graph:
    """Values are their names. Where a value is expected, a number or a list of numbers is an int64 constant."""

    def __init__(self, name: str, parent: Graph | None = None) -> None:
        self.proto = helper.make_graph([], name, [], [])
        self.root: Graph = parent.root if parent else self  # It owns all the constants and functions.
        self.functions: dict[str, onnx.FunctionProto] = {}
        self.initializers: dict[str, TensorProto] = {}
        self.counter = itertools.count()

    def input(self, name: str, kind: int, shape: Shape) -> str:
        self.proto.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, kind: int, shape: Shape) -> None:
        if value != name:
            self("Identity", value, outputs=[name])
        self.proto.output.append(helper.make_tensor_value_info(name, kind, shape))

    def initializer(self, tensor: TensorProto) -> str:
        return self.root.initializers.setdefault(tensor.name, tensor).name

    def constant(self, value: Any, name: str | None = None) -> str:
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        return self.initializer(numpy_helper.from_array(array, name or f"{array.dtype}:{array.tolist()}"))

    def __call__(self, op: str, *inputs: Any, outputs: int | list[str] = 1, **attributes: Any) -> Any:
        """Add a node, whose `op` may be "domain::Name", and return its output or outputs."""
        domain, _, op = op.rpartition("::")
        label = f"{op}_{next(self.root.counter)}"
        names = outputs if isinstance(outputs, list) else [f"{label}:{index}" for index in range(outputs)]
        values = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.proto.node.append(helper.make_node(op, values, names, label, domain=domain or None, **attributes))
        return names[0] if len(names) == 1 else names

    def call(self, function: onnx.FunctionProto, *inputs: Any) -> Any:
        self.root.functions[function.name] = function
        return self(f"{DOMAIN}::{function.name}", *inputs, outputs=len(function.output))

    def cast(self, value: str, kind: int) -> str:
        return self("Cast", value, to=kind)

    def swiglu(self, gate: str, up: str) -> str:
        return self("Mul", self("Mul", gate, self("Sigmoid", gate)), up)

    def save(self, folder: Path) -> None:
        self.proto.initializer.extend(self.initializers.values())
        functions = list(self.functions.values())
        model = helper.make_model(
            self.proto, opset_imports=OPSETS, functions=functions, ir_version=12, producer_name="tokeneng"
        )
        (folder / f"{self.proto.name}.onnx").write_bytes(model.SerializeToString())
