"""The decoder's graph, built from onnxruntime's fused ops. One graph serves the prompt and each later token."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from .graph import FLOAT, INT32, INT64, Graph
from .ops import attention_op
from .weights import Weights

FUSED_ATTENTION = "com.microsoft::GroupQueryAttention"


@dataclass
class Span:
    """The tokens that some layers see. Hidden states are (batch x length, width)."""

    shape: str  # (batch, length, -1)
    rotary: tuple[str, str]
    last_slots: str  # (batch,): where each row's newest token sits in the cache.
    total: str


class Decoder:
    def __init__(self, model: Any, weights: Weights) -> None:
        self.model, self.weights, self.graph = model, weights, Graph("decoder")
        self.config, self.method = model.config.text_config, model.current_method()
        self.heads, self.shared_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        self.head_width = model.text_decoder.layers[0].self_attn.head_dim
        self.rotary_module = type(model.text_decoder.rotary_emb)(self.config)
        if self.config.hidden_act != "silu" or self.rotary_module.rope_type in ("dynamic", "longrope"):
            raise ValueError("ONNX export needs a SiLU decoder with fixed rotary frequencies. Use --format torch.")

    def norm(self, g: Graph, rows: str, module: str) -> str:
        return g("RMSNormalization", rows, self.weights.get(g, f"{module}.weight"), epsilon=self.config.rms_norm_eps)

    def rotary(self, g: Graph, positions: str) -> tuple[str, str]:
        """Rotary embedding stays outside the attention op, because pruning leaves gaps in the positions."""
        frequencies = g.constant(self.rotary_module.inv_freq.numpy(), "inv_freq")
        angles = g("Mul", g("Unsqueeze", g.cast(positions, FLOAT), [2]), frequencies)
        scale = np.array(self.rotary_module.attention_scaling, np.float32)
        cos, sin = (g.cast(g("Mul", g(op, angles), scale), self.weights.kind) for op in ("Cos", "Sin"))
        return cos, sin

    def project(self, g: Graph, normed: str, index: int, parts: str, shape: str, rotary: tuple[str, str]) -> list[str]:
        """Some of "q", "k" and "v", each (batch, length, heads x width). Queries and keys are rotated."""
        products = self.weights.linears(g, normed, *(f"layers.{index}.self_attn.{part}_proj" for part in parts))
        heads, states = {"q": self.heads, "k": self.shared_heads}, [g("Reshape", one, shape) for one in products]
        return [
            g("RotaryEmbedding", one, *rotary, num_heads=heads[part]) if part in heads else one
            for part, one in zip(parts, states, strict=True)
        ]

    def span(self, positions: str, past_lengths: str) -> Span:
        g = self.graph
        lengths = g("Add", g.input(past_lengths, INT64, ["batch"]), g("Shape", positions, start=1))
        g.output(past_lengths.replace("past_", ""), lengths, INT64, ["batch"])
        shape, total = g("Concat", g("Shape", positions), [-1], axis=0), g("ReduceMax", lengths, keepdims=0)
        return Span(shape, self.rotary(g, positions), g.cast(g("Sub", lengths, 1), INT32), g.cast(total, INT32))

    def cache(self, index: int) -> tuple[list[str], list[str]]:
        """A layer's past and present keys and values, which the runner binds to the same memory."""
        g, slots = self.graph, "slots" if index < self.method.cut else "pruned_slots"
        shape, parts = ["batch", self.shared_heads, slots, self.head_width], ("key", "value")
        present = [f"present.{index}.{part}" for part in parts]
        for name in present:
            g.output(name, name, self.weights.kind, shape)
        return [g.input(f"past_key_values.{index}.{part}", self.weights.kind, shape) for part in parts], present

    def attend(self, index: int, queries: str, keys: str, values: str, span: Span) -> str:
        past, present = self.cache(index)
        options = {
            "num_heads": self.heads,
            "kv_num_heads": self.shared_heads,
            "outputs": [f"attention.{index}", *present],
        }
        return self.graph(FUSED_ATTENTION, queries, keys, values, *past, span.last_slots, span.total, **options)[0]

    def steering(self, span: Span) -> Any:
        """`attend` for a steered layer. The method's op gives the last row, and only a prompt has others."""
        g, heads = self.graph, {"num_heads": self.heads, "kv_num_heads": self.shared_heads}
        function = attention_op(self.method, self.heads, self.shared_heads, self.head_width, self.model.dtype)
        gains, generated = g.input("gains", FLOAT, ["batch", "slots"]), g.input("generated", TensorProto.BOOL, [])
        if not self.method.steers_prompt:
            gains = g("Mul", gains, g.cast(generated, FLOAT))
        slots = g("Range", 0, g("Squeeze", g("Shape", gains, start=1)), 1)
        mask = g("LessOrEqual", slots, g("Reshape", g.cast(span.last_slots, INT64), [-1, 1, 1, 1]))
        own_last = g("Sub", span.last_slots, g.cast("past_lengths", INT32))
        own_total = g.cast(g("Squeeze", g("Shape", "position_ids", start=1)), INT32)

        def attend(index: int, queries: str, keys: str, values: str, _: Span) -> str:
            past, present = self.cache(index)
            output, *new = g(FUSED_ATTENTION, queries, keys, values, "", "", own_last, own_total, outputs=3, **heads)
            for old, added, name in zip(past, new, present, strict=True):
                g("TensorScatter", old, added, "past_lengths", outputs=[name])
            last = g.call(function, g("Slice", queries, [-1], [2**62], [1]), *present, mask, gains)
            return g("Concat", g("Slice", output, [0], [-1], [1]), last, axis=1)

        return attend

    def layer(self, index: int, hidden: str, span: Span, steer: Any) -> tuple[str, str, str]:
        """A layer's output, queries and keys."""
        g, linears, name = self.graph, self.weights.linears, f"layers.{index}"
        normed = self.norm(g, hidden, f"{name}.input_layernorm")
        queries, keys, values = self.project(g, normed, index, "qkv", span.shape, span.rotary)
        output = (steer if index in self.method.steered else self.attend)(index, queries, keys, values, span)
        rows = g("Reshape", output, [-1, self.heads * self.head_width])
        hidden = g("Add", hidden, *linears(g, rows, f"{name}.self_attn.o_proj"))
        normed = self.norm(g, hidden, f"{name}.post_attention_layernorm")
        gate, up = linears(g, normed, f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj")
        activated = g("Mul", g("Mul", gate, g("Sigmoid", gate)), up)
        return g("Add", hidden, *linears(g, activated, f"{name}.mlp.down_proj")), queries, keys

    def build(self, restructure: Any) -> Graph:
        g, width = self.graph, self.config.hidden_size
        hidden = g("Reshape", g.input("inputs_embeds", self.weights.kind, ["batch", "length", width]), [-1, width])
        span = self.span(g.input("position_ids", INT64, ["batch", "length"]), "past_lengths")
        steer = self.steering(span) if self.method.steered else None
        for index in range(self.config.num_hidden_layers):
            hidden, queries, keys = self.layer(index, hidden, span, steer)
            if index + 1 == self.method.cut < self.config.num_hidden_layers:
                hidden, positions = restructure(self, hidden, queries, keys)
                span = self.span(positions, "past_pruned_lengths")
        last = self.norm(g, g("Gather", g("Reshape", hidden, span.shape), -1, axis=1), "norm")
        tied = self.model.config.tie_word_embeddings and "lm_head.weight" not in self.weights.places
        (logits,) = self.weights.linears(g, last, "embed_tokens" if tied else "lm_head")
        g.output("logits", g.cast(logits, FLOAT), FLOAT, ["batch", self.config.vocab_size])
        return g
