"""ONNX graphs with the method inside, as functions in the domain `ai.tokeneng`."""

from importlib.util import find_spec


def require_onnx() -> None:
    if missing := [name for name in ("onnx", "onnxscript") if not find_spec(name)]:
        raise ImportError(
            f"ONNX export needs {' and '.join(missing)}. Install tokeneng with its extra [onnx] or [onnx-gpu]."
        )
