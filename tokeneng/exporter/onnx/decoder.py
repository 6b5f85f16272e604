"""The decoder's graph, built from onnxruntime's fused ops. One graph serves the prompt and each later token.

The weights push all else out of the processor's caches, so even a Reshape costs microseconds. Keep a layer's nodes few.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import FunctionProto

from .graph import BOOL, FLOAT, INT32, INT64, Graph
from .ops import attention_op
from .weights import Weights


@dataclass
class Span:
    """The tokens that some layers see."""

    rotary: tuple[str, str]
    last_slots: str  # (batch,): where each row's newest token sits in the cache.
    total: str


@dataclass
class Steering:
    """The method's attention op, and the inputs that all steered layers share."""

    function: FunctionProto
    mask: str
    gains: str
    is_one_token: str


class Decoder:
    def __init__(self, model: Any, weights: Weights) -> None:
        self.model, self.weights, self.graph = model, weights, Graph("decoder")
        self.config, self.method = model.config.text_config, model.current_method()
        self.cut = len(self.method.cached_layers()["main"])
        self.heads, self.shared_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        self.head_width = model.text_decoder.layers[0].self_attn.head_dim
        self.rotary_module = type(model.text_decoder.rotary_emb)(self.config)
        self.sections = getattr(self.rotary_module, "mrope_section", None)
        self.position_axes = [3] if self.sections else []
        if self.config.model_type == "qwen3":
            raise ValueError("The ONNX decoder has no norms for Qwen3's queries and keys. Use --format torch.")
        if self.config.hidden_act != "silu" or self.rotary_module.rope_type in ("dynamic", "longrope"):
            raise ValueError("ONNX export needs a SiLU decoder with fixed rotary frequencies. Use --format torch.")

    def norm(self, g: Graph, rows: str, module: str) -> str:
        return g("RMSNormalization", rows, self.weights.get(g, f"{module}.weight"), epsilon=self.config.rms_norm_eps)

    def add_norm(self, hidden: str, update: str, module: str) -> tuple[str, str]:
        """The sum, and its norm."""
        g, total, normed = self.graph, f"{module}.input", f"{module}.output"
        inputs, epsilon = (hidden, update, self.weights.get(g, f"{module}.weight")), self.config.rms_norm_eps
        g("com.microsoft::SkipSimplifiedLayerNormalization", *inputs, epsilon=epsilon, outputs=[normed, "", "", total])
        return total, normed

    def rotary(self, g: Graph, positions: str) -> tuple[str, str]:
        """Rotary embedding stays outside the attention op, because pruning leaves gaps in the positions."""
        frequencies = g.constant(self.rotary_module.inv_freq.numpy(), "inv_freq")
        if self.sections:  # Each frequency follows one of the position's three axes.
            positions = g("Gather", positions, np.repeat(np.arange(len(self.sections)) % 3, self.sections), axis=2)
        angles = g("Mul", g.cast(positions if self.sections else g("Unsqueeze", positions, [2]), FLOAT), frequencies)
        scale = np.array(self.rotary_module.attention_scaling, np.float32)
        cos, sin = (g.cast(g("Mul", g(op, angles), scale), self.weights.kind) for op in ("Cos", "Sin"))
        return cos, sin

    def project(self, g: Graph, normed: str, index: int, parts: str, rotary: tuple[str, str]) -> list[str]:
        """Some of "q", "k" and "v", each (batch, length, heads x width). Queries and keys are rotated."""
        products = self.weights.linears(g, normed, *(f"layers.{index}.self_attn.{part}_proj" for part in parts))
        heads = {"q": self.heads, "k": self.shared_heads}
        return [
            g("RotaryEmbedding", one, *rotary, num_heads=heads[part]) if part in heads else one
            for part, one in zip(parts, products, strict=True)
        ]

    def span(self, positions: str, past_lengths: str) -> Span:
        g = self.graph
        lengths = g("Add", g.input(past_lengths, INT64, ["batch"]), g("Shape", positions, start=1, end=2))
        g.output(past_lengths.replace("past_", ""), lengths, INT64, ["batch"])
        total = g("ReduceMax", lengths, keepdims=0)
        return Span(self.rotary(g, positions), g.cast(g("Sub", lengths, 1), INT32), g.cast(total, INT32))

    def cache(self, index: int) -> tuple[list[str], list[str]]:
        """A layer's past and present keys and values, which the runner binds to the same memory."""
        g, slots = self.graph, "slots" if index < self.cut else "pruned_slots"
        shape, parts = ["batch", self.shared_heads, slots, self.head_width], ("key", "value")
        present = [f"present.{index}.{part}" for part in parts]
        for name in present:
            g.output(name, name, self.weights.kind, shape)
        return [g.input(f"past_key_values.{index}.{part}", self.weights.kind, shape) for part in parts], present

    def fused_attention(self, g: Graph, states: list[str], span: Span, past: list[str], present: list[str]) -> str:
        inputs, outputs = (*states, *past, span.last_slots, span.total), [f"attention.{states[0]}", *present]
        heads = {"num_heads": self.heads, "kv_num_heads": self.shared_heads}
        return g("com.microsoft::GroupQueryAttention", *inputs, outputs=outputs, **heads)[0]

    def steering(self, span: Span) -> Steering:
        g = self.graph
        function = attention_op(self.method, self.heads, self.shared_heads, self.head_width, self.model.dtype)
        gains, generated = g.input("gains", FLOAT, ["batch", "slots"]), g.input("generated", BOOL, [])
        if not self.method.settings.boost_first_token:
            gains = g("Mul", gains, g.cast(generated, FLOAT))
        slots = g("Range", 0, g("Squeeze", g("Shape", gains, start=1)), 1)
        mask = g("LessOrEqual", slots, g("Reshape", g.cast(span.last_slots, INT64), [-1, 1, 1, 1]))
        return Steering(function, mask, gains, g("Equal", g("Shape", "inputs_embeds", start=1, end=2), 1))

    def steered_attention(self, index: int, states: list[str], span: Span, steering: Steering) -> str:
        """The method's op gives the last row. A prompt or a question has others, which the fused op gives."""
        g, (past, present), (queries, *new) = self.graph, self.cache(index), states
        for old, added, name in zip(past, new, present, strict=True):
            by_head = g("Transpose", g("Reshape", added, [0, 0, -1, self.head_width]), perm=[0, 2, 1, 3])
            g("TensorScatter", old, by_head, "past_lengths", outputs=[name])
        token, prompt = Graph(f"token.{index}", g), Graph(f"prompt.{index}", g)
        context = (*present, steering.mask, steering.gains)
        rows = self.fused_attention(prompt, states, span, present, [f"unused.{name}" for name in present])
        last = prompt.call(steering.function, prompt("Slice", queries, [-1], [2**62], [1]), *context)
        rows = prompt("Concat", prompt("Slice", rows, [0], [-1], [1]), last, axis=1)
        for branch, output in ((token, token.call(steering.function, queries, *context)), (prompt, rows)):
            branch.output(output, output, self.weights.kind, [None, None, self.heads * self.head_width])
        return g("If", steering.is_one_token, then_branch=token.proto, else_branch=prompt.proto)

    def finish_layer(self, index: int, hidden: str, attended: str) -> tuple[str, str]:
        """A layer's output, and that output under the norm that comes next."""
        g, linears, name = self.graph, self.weights.linears, f"layers.{index}"
        (update,) = linears(g, attended, f"{name}.self_attn.o_proj")
        hidden, normed = self.add_norm(hidden, update, f"{name}.post_attention_layernorm")
        gate, up = linears(g, normed, f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj")
        (update,) = linears(g, g.swiglu(gate, up), f"{name}.mlp.down_proj")
        is_last = index + 1 == self.config.num_hidden_layers
        return self.add_norm(hidden, update, "norm" if is_last else f"layers.{index + 1}.input_layernorm")

    def build(self, restructure: Any) -> Graph:
        g = self.graph
        hidden = g.input("inputs_embeds", self.weights.kind, ["batch", "length", self.config.hidden_size])
        normed = self.norm(g, hidden, "layers.0.input_layernorm")
        span = self.span(g.input("position_ids", INT64, ["batch", "length", *self.position_axes]), "past_lengths")
        steering = self.steering(span) if self.method.steered else None
        for index in range(self.config.num_hidden_layers):
            states = self.project(g, normed, index, "qkv", span.rotary)
            if steering and index in self.method.steered:
                attended = self.steered_attention(index, states, span, steering)
            else:
                attended = self.fused_attention(g, states, span, *self.cache(index))
            hidden, normed = self.finish_layer(index, hidden, attended)
            if index + 1 == self.cut < self.config.num_hidden_layers:
                hidden, positions = restructure(self, hidden, *states[:2])
                normed = self.norm(g, hidden, f"layers.{index + 1}.input_layernorm")
                span = self.span(positions, "past_pruned_lengths")
        last = g("Gather", normed, -1, axis=1)
        tied = self.model.config.tie_word_embeddings and "lm_head.weight" not in self.weights.places
        (logits,) = self.weights.linears(g, last, "embed_tokens" if tied else "lm_head")
        g.output("logits", g.cast(logits, FLOAT), FLOAT, ["batch", self.config.vocab_size])
        return g
