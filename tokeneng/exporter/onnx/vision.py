"""The graphs that turn pixels into visual tokens, traced from the family's own code on the meta device."""

from typing import Any

import torch
from onnxscript import ir

from .graph import FLOAT, INT64, Graph
from .ops import prepare_op
from .tracing import plain_nodes, trace
from .weights import Weights, plain_key

NOTES = {"gains": (FLOAT, 1), "quota": (INT64, 1), "pool": (FLOAT, 2), "pool_origins": (INT64, 1)}  # Kind and rank.


def inline(graph: Graph, traced: Any, weights: Weights) -> None:
    """Add a traced model's nodes to a graph, with its weights read from the export's files."""
    for name, value in list(traced.graph.initializers.items()):
        if value.uses() and value.const_value.raw.is_meta:
            graph("Identity", weights.get(graph, plain_key(name.removeprefix("owner."))), outputs=[name])
        elif value.uses():
            graph.constant(value.const_value.numpy(), name)
        del traced.graph.initializers[name]
    graph.proto.node.extend(plain_nodes(ir.to_proto(traced).graph))


def vision_graphs(model: Any, weights: Weights) -> list[Graph]:
    """`vision_encoder` takes one crop, and `prepare_image` takes the results for all of an image's crops."""
    method, size = model.current_method(), model.config.vision_config.image_size
    layers, pixels = sorted(set(method.saliency_layers)), torch.empty(1, 3, size, size, device="meta")

    def encode(crop: Any) -> tuple[Any, ...]:
        features, saliency = model.encode_crops(crop.to(model.dtype), layers)
        return features, *(saliency[layer] for layer in layers)

    names, examples = ["features", *(f"saliency.{layer}" for layer in layers)], encode(pixels)
    encoder, prepare = Graph("vision_encoder"), Graph("prepare_image")
    encoder.input("pixel_values", FLOAT, pixels.shape)
    inline(encoder, trace(encode, {"pixel_values": (pixels, [])}, names, model), weights)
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
