"""The custom ops that any method gets from its hooks. docs/onnx.md describes their inputs and outputs."""

from typing import Any, cast

import onnx
import torch

from ...modeling.features.guidance import Guided, implausible
from ...modeling.features.steering import SteeredAttention
from ...modeling.method import Method
from ...modeling.tokens import Picture
from .tracing import custom_op


def prepare_op(method: Method, width: int, cells: int | None, patches: int | None) -> onnx.FunctionProto | None:
    """`Method.prepare`: PAINT's token selection, PAI's gains, or SeeMe's pool.

    A crop has `cells` tokens, of which `patches` have a saliency. Both are None where crops have any size.
    """
    layers = sorted(set(method.saliency_layers))
    tokens = 2 * (cells or 4) + 1

    def prepare(embeds: Any, places: Any, *saliency: Any) -> Any:
        per_crop = cells or (saliency[0].shape[1] if saliency else 0)
        return method.prepare(Picture(embeds, places, per_crop, dict(zip(layers, saliency, strict=True))))

    inputs = {"embeds": (torch.rand(tokens, width), [0]), "cells": (torch.arange(tokens), [0])}
    inputs |= {f"saliency.{layer}": (torch.rand(3, patches or 11), [0] if patches else [0, 1]) for layer in layers}
    if not (outputs := list(prepare(*(example for example, _ in inputs.values())))):
        return None
    return custom_op(f"{type(method).__name__}Prepare", lambda *args: tuple(prepare(*args).values()), inputs, outputs)


def attention_op(method: Method, heads: int, shared_heads: int, width: int, dtype: torch.dtype) -> onnx.FunctionProto:
    """`SteeredAttention.steer`, for the last query."""

    def attend(query: Any, keys: Any, values: Any, mask: Any, gains: Any) -> Any:
        query = query.reshape(-1, shared_heads, heads // shared_heads, width)  # Heads that share keys become rows.
        output = cast(SteeredAttention, method.attention_class).steer(query, keys, values, mask, gains, method.settings)
        return output.reshape(-1, 1, heads * width)

    inputs = {"query": (torch.rand(3, 1, heads * width, dtype=dtype), [0])}
    inputs |= {name: (torch.rand(3, shared_heads, 11, width, dtype=dtype), [0, 2]) for name in ("keys", "values")}
    inputs |= {"mask": (torch.rand(3, 1, 1, 11) < 2, [0, 3]), "gains": (torch.rand(3, 11), [0, 1])}
    return custom_op(f"{type(method).__name__}Attention", attend, inputs, ["output"])


def guidance_op(method: Guided, vocabulary: int) -> onnx.FunctionProto:
    """`Guided.score`, with its cut and without."""

    def guide(logits: Any) -> Any:
        scores = method.score(logits[:1], logits[None, 1:])
        return scores.masked_fill(implausible(logits[:1], method.cutoff), -torch.inf), scores

    return custom_op("Guidance", guide, {"logits": (torch.rand(2, vocabulary), [])}, ["scores", "uncut"])
