"""Qwen2.5-VL's vision tower, built from fused ops: tracing its own code would fix the image's size.

Patches stay in the processor's order. `windows` lists each window's patches, with -1 where one at the edge has
fewer, and `slots` is each patch's place in that table.
"""

from typing import Any

import torch

from ...modeling.attention import attention_scores, masked_softmax
from ...modeling.vision import split_heads
from .graph import BOOL, FLOAT, INT32, INT64, Graph
from .tracing import custom_op
from .weights import Weights

EPSILON = 1e-6  # transformers has it built in.


def received_op(heads: int, width: int) -> Any:
    """The attention that each key gets from the real queries of its window, averaged over heads."""

    def received(queries: Any, keys: Any, real_queries: Any, real_keys: Any) -> Any:
        scores = attention_scores(split_heads(queries, heads), split_heads(keys, heads))
        return (real_queries[:, None, None].float() @ masked_softmax(scores, real_keys[:, None, None])).mean(dim=(1, 2))

    inputs = {"queries": (torch.rand(3, 5, width), [0, 1]), "keys": (torch.rand(3, 7, width), [0, 1])}
    inputs |= {"real_queries": (torch.rand(3, 5) < 2, [0, 1]), "real_keys": (torch.rand(3, 7) < 2, [0, 1])}
    return custom_op("PaintSaliency", received, inputs, ["received"])


class WindowedTower:
    def __init__(self, model: Any, weights: Weights) -> None:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLVisionRotaryEmbedding

        self.config = config = model.config.vision_config
        self.weights = weights
        self.graph = g = Graph("vision_encoder")
        self.salient = sorted(set(model.current_method().saliency_layers))
        self.received: Any = self.salient and received_op(config.num_heads, config.hidden_size)
        g.input("windows", INT64, ["count", (config.window_size // config.patch_size) ** 2])
        g.input("slots", INT64, ["patches"])
        self.real = g("GreaterOrEqual", "windows", 0)
        frequencies = Qwen2_5_VLVisionRotaryEmbedding(config).inv_freq.numpy()
        places = g.cast(g.input("patch_places", INT64, ["patches", 2]), FLOAT)
        angles = g("Mul", g("Unsqueeze", places, [2]), g.constant(frequencies, "inv_freq"))
        angles = g("Reshape", angles, [1, -1, 2 * len(frequencies)])
        self.rotary = [g.cast(g(op, angles), weights.kind) for op in ("Cos", "Sin")]

    def norm(self, rows: str, module: str) -> str:
        return self.graph("RMSNormalization", rows, self.weights.get(self.graph, f"{module}.weight"), epsilon=EPSILON)

    def linear(self, rows: str, module: str) -> str:
        return self.weights.tower_linear(self.graph, rows, module)

    def into_windows(self, rows: str) -> str:
        return self.graph("Gather", self.graph("Squeeze", rows, [0]), "windows")

    def from_windows(self, rows: str, width: int) -> str:
        g = self.graph
        return g("Gather", g("Reshape", rows, [1, -1, width]), "slots", axis=1)

    def received_from_all(self, index: int, queries: str, keys: str) -> str:
        """One window of queries at a time, since all the scores of a large image would not fit in memory."""
        g = self.graph
        body = Graph(f"window.{index}", g)
        total = body.input(f"total.{index}", FLOAT, [1, None])
        own = body.input(f"queries.{index}", FLOAT, [None, self.config.hidden_size])
        real = body.input(f"real.{index}", BOOL, [None])
        everything = g("Unsqueeze", g("GreaterOrEqual", "slots", 0), [0])
        part = body.call(self.received, body("Unsqueeze", own, [0]), keys, body("Unsqueeze", real, [0]), everything)
        body.output(f"sum.{index}", body("Add", total, part), FLOAT, [1, None])
        zeros = g.cast(g("Not", everything), FLOAT)
        return g("Scan", zeros, queries, self.real, body=body.proto, num_scan_inputs=2)

    def add_saliency(self, index: int, queries: str, keys: str) -> None:
        g = self.graph
        queries, keys = g.cast(self.into_windows(queries), FLOAT), g.cast(keys, FLOAT)
        if index in self.config.fullatt_block_indexes:
            received = self.received_from_all(index, queries, keys)
        else:
            received = self.from_windows(
                g.call(self.received, queries, self.into_windows(keys), self.real, self.real), 1
            )
        by_token = g("ReduceMean", g("Reshape", received, [1, -1, self.config.spatial_merge_size**2]), [2], keepdims=0)
        g.output(f"saliency.{index}", g("Div", by_token, g.cast(g("Size", "slots"), FLOAT)), FLOAT, [1, "tokens"])

    def attention(self, index: int, normed: str) -> str:
        g = self.graph
        heads = self.config.num_heads
        *states, values = g(
            "Split", self.linear(normed, f"visual.blocks.{index}.attn.qkv"), axis=-1, num_outputs=3, outputs=3
        )
        queries, keys = (g("RotaryEmbedding", part, *self.rotary, num_heads=heads) for part in states)
        if index in self.salient:
            self.add_saliency(index, queries, keys)
        if index in self.config.fullatt_block_indexes:
            return g("com.microsoft::MultiHeadAttention", queries, keys, values, num_heads=heads)
        inputs = (*map(self.into_windows, (queries, keys, values)), "", g.cast(self.real, INT32))
        attended = g("com.microsoft::MultiHeadAttention", *inputs, num_heads=heads, mask_filter_value=-1e30)
        return self.from_windows(attended, self.config.hidden_size)

    def build(self) -> Graph:
        g, config, kind = self.graph, self.config, self.weights.kind
        if config.hidden_act != "silu":
            raise ValueError("ONNX export needs a SiLU vision tower for this family. Use --format torch.")
        size = config.in_channels * config.temporal_patch_size * config.patch_size**2
        pixels = g("Unsqueeze", g.cast(g.input("pixel_values", FLOAT, ["patches", size]), kind), [0])
        kernel = g("Reshape", self.weights.get(g, "visual.patch_embed.proj.weight"), [-1, size])
        hidden = g("MatMul", pixels, g("Transpose", kernel))
        for index in range(config.depth):
            name = f"visual.blocks.{index}"
            attended = self.attention(index, self.norm(hidden, f"{name}.norm1"))
            hidden = g("Add", hidden, self.linear(attended, f"{name}.attn.proj"))
            normed = self.norm(hidden, f"{name}.norm2")
            gate, up = (self.linear(normed, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
            hidden = g("Add", hidden, self.linear(g.swiglu(gate, up), f"{name}.mlp.down_proj"))
        width = config.hidden_size * config.spatial_merge_size**2
        merged = g("Reshape", self.norm(hidden, "visual.merger.ln_q"), [1, -1, width])
        features = self.linear(g("Gelu", self.linear(merged, "visual.merger.mlp.0")), "visual.merger.mlp.2")
        g.output("features", features, kind, [1, "tokens", config.out_hidden_size])
        return g
