"""The graphs that turn pixels into visual tokens, traced from the family's own code on the meta device."""

from typing import Any

import torch
from onnxscript import ir

from ...checkpoint.weights import plain_key
from .graph import DOMAIN, FLOAT, INT64, Graph
from .ops import prepare_op
from .qwen import WindowedTower
from .tracing import plain_nodes, trace
from .weights import Weights

NOTES = {"gains": (FLOAT, 1), "quota": (INT64, 1), "pool": (FLOAT, 2), "pool_origins": (INT64, 1)}  # Kind and rank.


class WholeTileEmbeddings(torch.nn.Module):
    """Idefics3's embeddings, whose positions follow a mask in ways that cannot be traced. A whole tile's are fixed."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.patch_embedding = stock.patch_embedding
        self.position_embedding = stock.position_embedding
        self.register_buffer("position_ids", torch.empty(1, stock.num_positions, dtype=torch.long, device="meta"))

    def forward(self, pixels: Any, mask: Any) -> Any:
        return self.patch_embedding(pixels).flatten(2).transpose(1, 2) + self.position_embedding(self.position_ids)


class Placeholder(torch.nn.Module):
    """Traces to one node with a linear layer's name, which `inline` replaces."""

    def __init__(self, name: str, outputs: int) -> None:
        super().__init__()
        self.name = name
        self.outputs = outputs

    def forward(self, rows: Any) -> Any:
        shape = (*rows.shape[:-1], self.outputs)
        attributes: Any = {"module": self.name}
        node = torch.onnx.ops.symbolic(
            f"{DOMAIN}::Linear", [rows], attributes, dtype=rows.dtype, shape=shape, version=1
        )
        return node.to(rows.device)


def fix_positions(model: Any) -> Any:
    """The patches' positions: the one buffer that a tower has, and that no file holds."""
    tower = next(module for module in model.modules() if hasattr(getattr(module, "embeddings", None), "num_positions"))
    stock = tower.embeddings
    if hasattr(stock, "position_ids"):
        return torch.arange(stock.num_positions)[None].numpy()
    real = type(stock)(model.config.vision_config)
    asked = []
    real.position_embedding.register_forward_pre_hook(lambda _, inputs: asked.extend(inputs))
    side = stock.image_size // stock.patch_size
    real(torch.zeros(1, 3, stock.image_size, stock.image_size), torch.ones(1, side, side, dtype=torch.bool))
    tower.embeddings = WholeTileEmbeddings(stock)
    return asked[0].numpy()


def inline(graph: Graph, traced: Any, weights: Weights, positions: Any = None) -> None:
    """Add a traced model's nodes to a graph, with its weights read from the export's files."""
    for name, value in list(traced.graph.initializers.items()):
        if value.uses() and name.endswith("position_ids"):
            graph.constant(positions, name)
        elif value.uses() and value.const_value.raw.is_meta:
            graph("Identity", weights.get(graph, plain_key(name.removeprefix("owner."))), outputs=[name])
        elif value.uses():
            graph.constant(value.const_value.numpy(), name)
        del traced.graph.initializers[name]
    for node in plain_nodes(ir.to_proto(traced).graph):
        if node.domain == DOMAIN:
            product = weights.tower_linear(graph, node.input[0], node.attribute[0].s.decode())
            graph("Identity", product, outputs=list(node.output))
        else:
            graph.proto.node.append(node)


def traced_tower(model: Any, weights: Weights) -> Graph:
    size = model.config.vision_config.image_size
    layers = sorted(set(model.current_method().saliency_layers))
    pixels = torch.empty(1, 3, size, size, device="meta")
    positions = fix_positions(model)

    def encode(crop: Any) -> tuple[Any, ...]:
        features, saliency = model.encode_crops(crop.to(model.dtype), layers)
        return features, *(saliency[layer] for layer in layers)

    examples = encode(pixels)
    for name, module in list(model.named_modules()) if weights.int8 else ():
        if isinstance(module, torch.nn.Linear):
            model.set_submodule(name, Placeholder(plain_key(name), module.out_features))
    names = ["features", *(f"saliency.{layer}" for layer in layers)]
    encoder = Graph("vision_encoder")
    encoder.input("pixel_values", FLOAT, pixels.shape)
    inline(encoder, trace(encode, {"pixel_values": (pixels, [])}, names, model), weights, positions)
    for name, example in zip(names, examples, strict=True):
        encoder.output(name, name, weights.kind if name == "features" else FLOAT, example.shape)
    return encoder


def vision_graphs(model: Any, weights: Weights) -> list[Graph]:
    """`vision_encoder` takes one crop, and `prepare_image` takes the results for all of an image's crops."""
    is_windowed = hasattr(model.config.vision_config, "fullatt_block_indexes")
    encoder = WindowedTower(model, weights).build() if is_windowed else traced_tower(model, weights)
    prepare = Graph("prepare_image")
    shapes: dict[str, list[Any]] = {}
    for output in encoder.proto.output:
        tensor = output.type.tensor_type
        shapes[output.name] = [axis.dim_value or None for axis in tensor.shape.dim[1:]]
        prepare.input(output.name, tensor.elem_type, ["crops", *shapes[output.name]])
    cells, width = shapes.pop("features")

    features = torch.empty(3, cells or 5, width, dtype=model.dtype, device="meta")
    inputs = {"features": (features, [0] if cells else [0, 1])}
    inputs[prepare.input("cells", INT64, ["tokens"])] = (torch.empty(7, dtype=torch.long, device="meta"), [0])
    inline(prepare, trace(model.arrange, inputs, ["embeds"], model), weights)
    prepare.output("embeds", "embeds", weights.kind, ["tokens", width])
    patches = next((shape[0] for shape in shapes.values()), cells)
    if function := prepare_op(model.current_method(), width, cells, patches):
        notes = prepare.call(function, prepare.cast("embeds", FLOAT), "cells", *shapes)
        for name, value in zip(function.output, [notes] if isinstance(notes, str) else notes, strict=True):
            kind, rank = NOTES[name]
            prepare.output(name, value, kind, [None] * rank)
    return [encoder, prepare]
