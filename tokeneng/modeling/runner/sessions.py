"""Opening the graphs, and keeping the decoder's cache on its device."""

import hashlib
import json
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np


def check_files(folder: Path, facts: dict[str, Any]) -> None:
    """The graphs read weights at fixed offsets, and have their settings built in."""
    for name, expected in facts["headers"].items():
        with (folder / name).open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), 100_000_000))
        if hashlib.sha256(header).hexdigest() != expected:
            raise ValueError(f"{name} was rewritten after the ONNX graphs were made. Export again.")
    if json.loads((folder / "config.json").read_bytes())["mitigation"] != facts["mitigation"]:
        raise ValueError("config.json's settings changed after the ONNX graphs were made. Export again with --set.")


def open_session(path: Path, device: str, threads: int | None) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise ImportError("The ONNX runner needs onnxruntime. Install it, or onnxruntime-gpu for CUDA.") from None
    options, (kind, _, index) = onnxruntime.SessionOptions(), device.partition(":")
    options.log_severity_level, options.intra_op_num_threads = 3, threads or 0
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle sessions leave the cores to the next.
    if kind == "cpu":
        return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    if kind != "cuda":
        raise ValueError(f"The ONNX runner has no device '{device}'. Use cpu or cuda.")
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers = [("CUDAExecutionProvider", {"device_id": int(index or 0)}), "CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(str(path), options, providers)
        session.disable_fallback()
        if "CUDAExecutionProvider" in session.get_providers():
            return session
    both = {"onnxruntime", "onnxruntime-gpu"} <= {package.name for package in distributions()}
    remedy = (
        "Uninstall onnxruntime and onnxruntime-gpu, then install only the second" if both else "Install onnxruntime-gpu"
    )
    raise ValueError(f"CUDA was asked for, but onnxruntime would use the CPU. {remedy}, and check the CUDA driver.")


class BoundDecoder:
    """One answer's cache, which the decoder updates in place. Its rows are filled one by one, and step together."""

    def __init__(self, session: Any, rows: int, slots: dict[str, int], dtype: Any, device: str) -> None:
        from onnxruntime import OrtValue

        kind, _, index = device.partition(":")
        self.session, self.dtype, self.place = session, dtype, (kind, int(index or 0))
        self.inputs = {item.name for item in session.get_inputs()}
        # Zeros, because the method's attention reads unused slots too, and 0 x NaN is NaN.
        self.buffers = {
            item.name: OrtValue.ortvalue_from_numpy(
                np.zeros((rows, item.shape[1], slots[item.shape[2]], item.shape[3]), dtype), *self.place
            )
            for item in session.get_inputs()
            if item.name.startswith("past_key_values")
        }
        self.lengths = {
            name: np.zeros(rows, np.int64) for name in ("lengths", "pruned_lengths") if f"past_{name}" in self.inputs
        }
        self.rows = slice(0)

    def select(self, rows: slice) -> None:
        self.rows, self.binding = rows, self.session.io_binding()
        for name in ("logits", *self.lengths):
            self.binding.bind_output(name)
        for name, buffer in self.buffers.items():
            shape = buffer.shape()[1:]
            start = buffer.data_ptr() + rows.start * int(np.prod(shape)) * np.dtype(self.dtype).itemsize
            view = (*self.place, self.dtype, [rows.stop - rows.start, *shape], start)
            self.binding.bind_input(name, *view)
            self.binding.bind_output(name.replace("past_key_values", "present"), *view)

    def __call__(self, rows: slice, feeds: dict[str, Any]) -> Any:
        """The last position's logits. Feeds that this graph has no use for are left out."""
        if rows != self.rows:
            self.select(rows)
        feeds = feeds | {f"past_{name}": lengths[rows] for name, lengths in self.lengths.items()}
        for name in self.inputs & feeds.keys():
            self.binding.bind_cpu_input(name, feeds[name])
        self.session.run_with_iobinding(self.binding)
        logits, *lengths = (value.numpy().copy() for value in self.binding.get_outputs()[: 1 + len(self.lengths)])
        for name, values in zip(self.lengths, lengths, strict=True):
            self.lengths[name][rows] = values
        return logits
