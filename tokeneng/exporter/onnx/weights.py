"""Weights for graphs: pointers into the export's safetensors files, or int8 copies in a file of their own."""

from pathlib import Path

import numpy as np
import torch
from onnx import TensorProto

from ...checkpoint.weights import plain_key, read_header
from .graph import Graph

KINDS = {"F32": (TensorProto.FLOAT, torch.float32), "F16": (TensorProto.FLOAT16, torch.float16)}
KINDS["BF16"] = (TensorProto.BFLOAT16, torch.bfloat16)
INT8_FILE = "decoder.int8.data"
BLOCK = 64


def pointer(name: str, kind: int, shape: list[int], file: str, start: int, length: int) -> TensorProto:
    tensor = TensorProto(name=name, data_type=kind, dims=shape, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": file, "offset": start, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Round each block of a row to the nearest of 255 levels around 128, as MatMulNBits reads them."""
    blocks = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    scales = (blocks.abs().amax(dim=2, keepdim=True) / 127).clamp(min=1e-30)
    return (blocks / scales).round_().add_(128).to(torch.uint8), scales[..., 0]


class Weights:
    def __init__(self, folder: Path, precision: str) -> None:
        self.folder, self.int8 = folder, precision == "int8"
        self.kind = TensorProto.FLOAT16 if precision == "float16" else TensorProto.FLOAT
        self.headers = {path.name: read_header(path) for path in sorted(folder.glob("*.safetensors"))}
        self.places = {
            plain_key(key): (file, entry) for file, h in self.headers.items() for key, entry in h.tensors.items()
        }

    def stored(self, key: str) -> TensorProto:
        if key not in self.places:
            raise ValueError(f"The source lacks the weight {key}. Download it again.")
        file, entry = self.places[key]
        if entry["dtype"] not in KINDS:
            raise ValueError(f"{key} is stored as {entry['dtype']}. ONNX export needs a source that is not quantized.")
        start, stop = (self.headers[file].data_start + offset for offset in entry["data_offsets"])
        return pointer(key, KINDS[entry["dtype"]][0], entry["shape"], file, start, stop - start)

    def get(self, graph: Graph, key: str) -> str:
        """A weight in the graph's dtype. The runtime does the cast once, when it loads."""
        tensor = self.stored(key)
        return (
            graph.initializer(tensor)
            if tensor.data_type == self.kind
            else graph.cast(graph.initializer(tensor), self.kind)
        )

    def read(self, key: str) -> torch.Tensor:
        file, start, length = (entry.value for entry in self.stored(key).external_data)
        raw = torch.from_numpy(np.fromfile(self.folder / file, np.uint8, int(length), offset=int(start)))
        return raw.view(KINDS[self.places[key][1]["dtype"]][1]).view(self.places[key][1]["shape"])

    def quantized(self, graph: Graph, keys: list[str]) -> list[str]:
        """The levels and scales of some matrices, one below the other."""
        names = [f"{'+'.join(keys)}.{part}" for part in ("int8", "scales")]
        pieces = [quantize(rows) for key in keys for rows in self.read(key).split(256)]
        parts = [torch.cat(part) for part in zip(*pieces, strict=True)]
        with (self.folder / INT8_FILE).open("ab") as sidecar:
            for name, kind, part in zip(names, (TensorProto.UINT8, TensorProto.FLOAT), parts, strict=True):
                sidecar.write(bytes(-sidecar.tell() % 4096))
                graph.initializer(pointer(name, kind, list(part.shape), INT8_FILE, sidecar.tell(), part.nbytes))
                sidecar.write(part.numpy().data)
        return names

    def linears(self, graph: Graph, rows: str, *modules: str) -> list[str]:
        """Each module's output for the same rows. In int8 they share one product, which rounds the rows once."""
        keys = [f"{module}.weight" for module in modules]
        if self.int8:
            heights, width = [self.stored(key).dims[0] for key in keys], self.stored(keys[0]).dims[1]
            # Accuracy level 4 multiplies in int8, and is many times faster than the default.
            options = {"K": width, "N": sum(heights), "bits": 8, "block_size": BLOCK, "accuracy_level": 4}
            product = graph("com.microsoft::MatMulNBits", rows, *self.quantized(graph, keys), **options)
            products = graph("Split", product, heights, axis=-1, outputs=len(keys)) if keys[1:] else [product]
        else:
            products = [graph("com.microsoft::FusedMatMul", rows, self.get(graph, key), transB=1) for key in keys]
        return [
            graph("Add", product, self.get(graph, f"{module}.bias")) if f"{module}.bias" in self.places else product
            for module, product in zip(modules, products, strict=True)
        ]
