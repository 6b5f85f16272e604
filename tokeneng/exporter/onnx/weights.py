"""Weights for graphs: pointers into the export's safetensors files, or into data files of the graphs' own."""

from pathlib import Path

import numpy as np
import torch
from onnx import TensorProto

from ...checkpoint.weights import plain_key, read_header
from .graph import FLOAT, Graph

KINDS = {"F32": (TensorProto.FLOAT, torch.float32), "F16": (TensorProto.FLOAT16, torch.float16)}
KINDS["BF16"] = (TensorProto.BFLOAT16, torch.bfloat16)
INT8_FILE = "decoder.int8.data"
TOWER_FILE = "vision_encoder.int8.data"
FLOAT_FILE = "weights.data"  # In a standalone export, all that is not quantized.
TOWER_LEVELS = 63  # With more, two products can overflow the 16-bit sums of processors that have only AVX2.


def pointer(name: str, kind: int, shape: list[int], file: str, start: int, length: int) -> TensorProto:
    tensor = TensorProto(name=name, data_type=kind, dims=shape, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": file, "offset": start, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def block_size(width: int) -> int:
    """Longer blocks are faster. A narrow model has too few in a row to spare any."""
    return 128 if width >= 2048 else 64


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Round each block of a row to the nearest of 255 levels around 128, as MatMulNBits reads them."""
    size = block_size(weight.shape[1])
    blocks = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % size)).unflatten(1, (-1, size))
    scales = (blocks.abs().amax(dim=2, keepdim=True) / 127).clamp(min=1e-30)
    return (blocks / scales).round_().add_(128).to(torch.uint8), scales[..., 0]


class Weights:
    def __init__(self, folder: Path, precision: str, standalone: bool) -> None:
        self.folder = folder
        self.int8 = precision == "int8"
        self.standalone = standalone
        self.kind = TensorProto.FLOAT16 if precision == "float16" else TensorProto.FLOAT
        self.headers = {path.name: read_header(path) for path in sorted(folder.glob("*.safetensors"))}
        self.places = {
            plain_key(key): (file, entry) for file, h in self.headers.items() for key, entry in h.tensors.items()
        }
        self.written: dict[str, TensorProto] = {}

    def stored(self, key: str) -> TensorProto:
        if key not in self.places:
            raise ValueError(f"The source lacks the weight {key}. Download it again.")
        file, entry = self.places[key]
        if entry["dtype"] not in KINDS:
            raise ValueError(f"{key} is stored as {entry['dtype']}. ONNX export needs a source that is not quantized.")
        start, stop = (self.headers[file].data_start + offset for offset in entry["data_offsets"])
        return pointer(key, KINDS[entry["dtype"]][0], entry["shape"], file, start, stop - start)

    def write(self, file: str, name: str, kind: int, tensor: torch.Tensor) -> None:
        with (self.folder / file).open("ab") as data:
            data.write(bytes(-data.tell() % (4096 if tensor.nbytes > 65536 else 64)))  # Large ones are mapped.
            self.written[name] = pointer(name, kind, list(tensor.shape), file, data.tell(), tensor.nbytes)
            data.write(tensor.contiguous().view(torch.uint8).numpy().data)

    def as_stored(self, graph: Graph, key: str) -> str:
        if self.standalone and key not in self.written:
            self.write(FLOAT_FILE, key, self.stored(key).data_type, self.read(key))
        return graph.initializer(self.written[key] if self.standalone else self.stored(key))

    def get(self, graph: Graph, key: str) -> str:
        """A weight in the graph's dtype. The runtime does the cast once, when it loads."""
        value = self.as_stored(graph, key)
        return value if self.stored(key).data_type == self.kind else graph.cast(value, self.kind)

    def read(self, key: str) -> torch.Tensor:
        file, start, length = (entry.value for entry in self.stored(key).external_data)
        raw = torch.from_numpy(np.fromfile(self.folder / file, np.uint8, int(length), offset=int(start)))
        return raw.view(KINDS[self.places[key][1]["dtype"]][1]).view(self.places[key][1]["shape"])

    def quantized(self, graph: Graph, keys: list[str]) -> list[str]:
        """The levels and scales of some matrices, one below the other."""
        names = [f"{'+'.join(keys)}.{part}" for part in ("int8", "scales")]
        if names[0] not in self.written:
            pieces = [quantize(rows) for key in keys for rows in self.read(key).split(256)]
            for name, kind, parts in zip(names, (TensorProto.UINT8, FLOAT), zip(*pieces, strict=True), strict=True):
                self.write(INT8_FILE, name, kind, torch.cat(parts))
        return [graph.initializer(self.written[name]) for name in names]

    def look_up(self, graph: Graph, key: str, ids: str) -> str:
        """Some rows of a table. A tied output head shares the int8 ones."""
        if not self.int8:
            return graph.cast(graph("Gather", self.as_stored(graph, key), ids), self.kind)
        levels, scales = (graph("Gather", part, ids) for part in self.quantized(graph, [key]))
        centred = graph("Sub", graph.cast(levels, FLOAT), np.array(128, np.float32))
        rows = graph("Reshape", graph("Mul", centred, graph("Unsqueeze", scales, [-1])), [0, 0, -1])
        return graph("Slice", rows, [0], [self.stored(key).dims[1]], [2])

    def add_bias(self, graph: Graph, product: str, module: str) -> str:
        has_bias = f"{module}.bias" in self.places
        return graph("Add", product, self.get(graph, f"{module}.bias")) if has_bias else product

    def tower_linear(self, graph: Graph, rows: str, module: str) -> str:
        """With a thousand rows, int8 is fast only with one scale for each row and each output.

        onnxruntime's own rounding takes one scale for all rows, which a few patches with huge values would set.
        """
        if not self.int8:
            return self.linears(graph, rows, module)[0]
        weight = self.read(f"{module}.weight").float()
        scales = (weight.abs().amax(dim=1) / TOWER_LEVELS).clamp(min=1e-30)
        names = [f"{module}.weight.{part}" for part in ("int8", "scales")]
        self.write(TOWER_FILE, names[0], TensorProto.INT8, (weight.T / scales).round().to(torch.int8))
        self.write(TOWER_FILE, names[1], FLOAT, scales)
        levels, output_scales = (graph.initializer(self.written[name]) for name in names)
        lowest = graph("Neg", graph("ReduceMin", rows, [-1]))
        peaks = graph("Max", graph("ReduceMax", rows, [-1]), lowest, np.array(1e-20, np.float32))
        step, middle = np.array(1 / 127, np.float32), np.array(128, np.uint8)
        rounded = graph("QuantizeLinear", graph("Div", rows, peaks), step, middle)
        product = graph("com.microsoft::MatMulIntegerToFloat", rounded, levels, step, output_scales, middle)
        return self.add_bias(graph, graph("Mul", product, peaks), module)

    def linears(self, graph: Graph, rows: str, *modules: str) -> list[str]:
        """Each module's output for the same rows. In int8 they share one product, which rounds the rows once."""
        keys = [f"{module}.weight" for module in modules]
        if self.int8:
            heights, width = [self.stored(key).dims[0] for key in keys], self.stored(keys[0]).dims[1]
            # Accuracy level 4 multiplies in int8, and is many times faster than the default.
            options = {"K": width, "N": sum(heights), "bits": 8, "block_size": block_size(width), "accuracy_level": 4}
            product = graph("com.microsoft::MatMulNBits", rows, *self.quantized(graph, keys), **options)
            products = graph("Split", product, heights, axis=-1, outputs=len(keys)) if keys[1:] else [product]
        else:
            products = [graph("com.microsoft::FusedMatMul", rows, self.get(graph, key), transB=1) for key in keys]
        return [self.add_bias(graph, product, module) for module, product in zip(modules, products, strict=True)]
