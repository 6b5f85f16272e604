"""The graphs that turn pixels into visual tokens, traced from the family's own code on the meta device."""

from typing import Any

import torch
from onnxscript import ir

from ...checkpoint.weights import plain_key
from .graph import FLOAT, INT64, Graph
from .ops import prepare_op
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
    graph.proto.node.extend(plain_nodes(ir.to_proto(traced).graph))


def vision_graphs(model: Any, weights: Weights) -> list[Graph]:
    """`vision_encoder` takes one crop, and `prepare_image` takes the results for all of an image's crops."""
    method, size = model.current_method(), model.config.vision_config.image_size
    layers, pixels = sorted(set(method.saliency_layers)), torch.empty(1, 3, size, size, device="meta")

    positions = fix_positions(model)

    def encode(crop: Any) -> tuple[Any, ...]:
        features, saliency = model.encode_crops(crop.to(model.dtype), layers)
        return features, *(saliency[layer] for layer in layers)

    names, examples = ["features", *(f"saliency.{layer}" for layer in layers)], encode(pixels)
    encoder, prepare = Graph("vision_encoder"), Graph("prepare_image")
    encoder.input("pixel_values", FLOAT, pixels.shape)
    inline(encoder, trace(encode, {"pixel_values": (pixels, [])}, names, model), weights, positions)
    for name, example in zip(names, examples, strict=True):
        kind = weights.kind if name == "features" else FLOAT
        encoder.output(name, name, kind, example.shape)
        prepare.input(name, kind, ["crops", *example.shape[1:]])

    (_, cells, width), patches = examples[0].shape, examples[-1].shape[1]
    inputs = {"features": (torch.empty(3, cells, width, dtype=model.dtype, device="meta"), [0])}
    inputs[prepare.input("cells", INT64, ["tokens"])] = (torch.empty(7, dtype=torch.long, device="meta"), [0])
    inline(prepare, trace(model.arrange, inputs, ["embeds"], model), weights)
    prepare.output("embeds", "embeds", weights.kind, ["tokens", width])
    function = prepare_op(method, width, cells, patches)
    notes = prepare.call(function, prepare.cast("embeds", FLOAT), "cells", *names[1:])
    for name, value in zip(function.output, [notes] if isinstance(notes, str) else notes, strict=True):
        kind, rank = NOTES[name]
        prepare.output(name, value, kind, [None] * rank)
    return [encoder, prepare]
