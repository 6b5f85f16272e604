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
    for name, size in facts["sizes"].items():
        if (folder / name).stat().st_size != size:
            raise ValueError(f"{name} is truncated or damaged. Export or download it again.")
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
        onnxruntime.preload_dlls()  # CUDA and cuDNN as pip installs them are on no search path.
        providers = [("CUDAExecutionProvider", {"device_id": int(index or 0)}), "CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(str(path), options, providers)
        session.disable_fallback()
        if "CUDAExecutionProvider" in session.get_providers():
            return session
    both = {"onnxruntime", "onnxruntime-gpu"} <= {package.name for package in distributions()}
    remedy = (
        "Uninstall onnxruntime and onnxruntime-gpu, then install only the second"
        if both
        else "Install 'onnxruntime-gpu[cuda,cudnn]'"
    )
    raise ValueError(f"CUDA was asked for, but onnxruntime would use the CPU. {remedy}, and check the CUDA driver.")


class BoundDecoder:
    """One answer's cache, which the decoder updates in place. Its rows are filled one by one, and step together."""

    def __init__(self, session: Any, rows: int, slots: dict[str, int], dtype: Any, device: str) -> None:
        kind, _, index = device.partition(":")
        self.session, self.dtype, self.place = session, dtype, (kind, int(index or 0))
        shapes = {item.name: item.shape for item in session.get_inputs()}
        self.inputs = set(shapes)
        self.vocabulary = next(item.shape[1] for item in session.get_outputs() if item.name == "logits")
        # Zeros, because the method's attention reads unused slots too, and 0 x NaN is NaN.
        self.buffers = {
            name: self.on_device(np.zeros((rows, shape[1], slots[shape[2]], shape[3]), dtype))
            for name, shape in shapes.items()
            if name.startswith("past_key_values")
        }
        self.lengths = {
            name: np.zeros(rows, np.int64) for name in ("lengths", "pruned_lengths") if f"past_{name}" in self.inputs
        }
        self.rows = slice(0)

    def on_device(self, array: Any) -> Any:
        from onnxruntime import OrtValue

        return OrtValue.ortvalue_from_numpy(array, *self.place)

    def grow(self, slots: int) -> None:
        for name, buffer in self.buffers.items():
            self.buffers[name] = self.on_device(np.pad(buffer.numpy(), [(0, 0), (0, 0), (0, slots), (0, 0)]))
        self.rows = slice(0)  # They are bound again at the next call.

    def copy_from(self, other: "BoundDecoder", length: int) -> None:
        """Take the first slots of another cache's first row."""
        for name, buffer in self.buffers.items():
            array = np.zeros(buffer.shape(), self.dtype)
            array[:, :, :length] = other.buffers[name].numpy()[:1, :, :length]
            self.buffers[name] = self.on_device(array)
        self.rows = slice(0)

    def rewind(self, length: int) -> None:
        for lengths in self.lengths.values():
            lengths[:] = length

    def select(self, rows: slice) -> None:
        self.rows, self.binding = rows, self.session.io_binding()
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
        lengths = {name: values[rows] for name, values in self.lengths.items()}
        feeds = feeds | {f"past_{name}": values.copy() for name, values in lengths.items()}
        for name in self.inputs & feeds.keys():
            self.binding.bind_cpu_input(name, feeds[name])
        logits = np.empty((rows.stop - rows.start, self.vocabulary), np.float32)
        for name, array in (lengths | {"logits": logits}).items():
            self.binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        self.session.run_with_iobinding(self.binding)
        return logits
