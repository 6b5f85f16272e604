"""mPLUG-Owl2's vision tower and abstractor, under the checkpoint's own key names."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import Conv2d, LayerNorm, Linear, Module, ModuleDict, ModuleList, Parameter
from torch.nn.functional import pad, scaled_dot_product_attention, silu


def attend_all(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Unmasked attention on (batch, length, heads, width)."""
    output = scaled_dot_product_attention(queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2))
    return output.transpose(1, 2).flatten(2)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    angles = positions[:, None] * 10000 ** (-torch.arange(width // 2) / (width / 2))
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class OwlEmbeddings(Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, patches = config.hidden_size, (config.image_size // config.patch_size) ** 2
        self.cls_token = Parameter(torch.zeros(1, 1, width))
        self.position_embedding = Parameter(torch.zeros(1, patches + 1, width))
        self.patch_embed = Conv2d(3, width, config.patch_size, config.patch_size, bias=False)
        self.pre_layernorm = LayerNorm(width, config.layer_norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patch_embed(pixels).flatten(2).transpose(1, 2)
        hidden = torch.cat([self.cls_token.expand(len(pixels), -1, -1), patches], dim=1)
        return self.pre_layernorm(hidden + self.position_embedding)


class OwlVisionLayer(Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, inner, self.heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self.input_layernorm = LayerNorm(width, config.layer_norm_eps)
        self.self_attn = ModuleDict({"query_key_value": Linear(width, 3 * width), "dense": Linear(width, width)})
        self.post_attention_layernorm = LayerNorm(width, config.layer_norm_eps)
        self.mlp = ModuleDict({"fc1": Linear(width, inner), "fc2": Linear(inner, width)})

    def forward(self, hidden: Tensor) -> Tensor:
        fused = self.self_attn["query_key_value"](self.input_layernorm(hidden))  # Laid out head by head.
        hidden = hidden + self.self_attn["dense"](attend_all(*fused.unflatten(-1, (self.heads, 3, -1)).unbind(3)))
        inner = self.mlp["fc1"](self.post_attention_layernorm(hidden))
        return hidden + self.mlp["fc2"](inner * (1.702 * inner).sigmoid())


class OwlTower(Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.embeddings = OwlEmbeddings(config)
        self.encoder: Any = ModuleDict(
            {"layers": ModuleList(OwlVisionLayer(config) for _ in range(config.num_hidden_layers))}
        )
        self.post_layernorm = LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = self.embeddings(pixels)
        for layer in self.encoder.layers:
            hidden = layer(hidden)
        return self.post_layernorm(hidden)


class OwlCrossAttention(Module):
    def __init__(self, sizes: dict[str, Any]) -> None:
        super().__init__()
        width, inner, self.heads = sizes["hidden_size"], sizes["intermediate_size"], sizes["num_attention_heads"]
        self.norm1, self.normk = LayerNorm(width), LayerNorm(width)
        self.attention = ModuleDict({name: Linear(width, width) for name in ("query", "key", "value")})
        mlp = ModuleDict({"w1": Linear(width, inner), "w2": Linear(inner, width), "w3": Linear(width, inner)})
        mlp["ffn_ln"] = LayerNorm(inner, sizes["layer_norm_eps"])
        self.output: Any = ModuleDict({"out_proj": Linear(width, width), "norm2": LayerNorm(width), "mlp": mlp})

    def forward(self, queries: Tensor, patches: Tensor, positions: Tensor) -> Tensor:
        queries = self.norm1(queries)  # The residual is the normalised input.
        context = torch.cat([queries, self.normk(patches)], dim=1)
        inputs = {"query": queries + positions[: queries.shape[1]], "key": context + positions, "value": context}
        mixed = attend_all(*(self.attention[name](x).unflatten(-1, (self.heads, -1)) for name, x in inputs.items()))
        hidden, mlp = queries + self.output.out_proj(mixed), self.output.mlp
        normed = self.output.norm2(hidden)
        return hidden + mlp.w2(mlp.ffn_ln(silu(mlp.w1(normed)) * mlp.w3(normed)))


class OwlAbstractor(Module):
    def __init__(self, sizes: dict[str, Any], text_width: int) -> None:
        super().__init__()
        self.query_embeds = Parameter(torch.zeros(1, sizes["num_learnable_queries"], sizes["hidden_size"]))
        layers = (ModuleDict({"crossattention": OwlCrossAttention(sizes)}) for _ in range(sizes["num_hidden_layers"]))
        self.encoder: Any = ModuleDict({"layers": ModuleList(layers)})
        self.visual_fc = Linear(sizes["hidden_size"], text_width)
        self.vit_eos = Parameter(torch.zeros(1, 1, text_width))

    def forward(self, patches: Tensor) -> Tensor:
        (_, count, width), side = self.query_embeds.shape, math.isqrt(patches.shape[1] - 1)
        # The checkpoint lacks these fixed tables: the queries', a zero row for CLS, then each patch's column and row.
        cells = torch.arange(side * side)
        grid = torch.cat([sinusoids(cells % side, width // 2), sinusoids(cells // side, width // 2)], dim=1)
        positions = torch.cat([sinusoids(torch.arange(count), width), pad(grid, (0, 0, 1, 0))]).to(patches)
        hidden = self.query_embeds.expand(len(patches), -1, -1)
        for layer in self.encoder.layers:
            hidden = layer.crossattention(hidden, patches, positions)
        return torch.cat([self.visual_fc(hidden), self.vit_eos.expand(len(patches), -1, -1)], dim=1)
