"""The loop over a CLIP or SigLIP tower. It stays on fused attention, and computes saliency on the side."""

from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor


def patch_saliency(queries: Tensor, keys: Tensor) -> Tensor:
    """The attention that each key gets, averaged over heads and queries. Both are (crops, heads, length, width)."""
    scaled = queries.float() * queries.shape[-1] ** -0.5
    heads = zip(scaled.unbind(1), keys.float().unbind(1), strict=True)  # One at a time, to bound the memory.
    total = reduce(torch.add, ((q @ k.transpose(1, 2)).softmax(dim=-1) for q, k in heads))
    return total.mean(dim=1) / queries.shape[1]  # One mean for all heads, since onnxruntime is slow along this axis.


def merge_blocks(saliency: dict[int, Tensor], side: int, block: int) -> dict[int, Tensor]:
    """Average each crop's saliency over the square blocks of patches that become one token."""
    blocks = (-1, side // block, block, side // block, block)
    return {layer: values.reshape(blocks).mean(dim=(2, 4)).flatten(1) for layer, values in saliency.items()}


def split_heads(states: Tensor, heads: int) -> Tensor:
    return states.unflatten(-1, (heads, -1)).transpose(1, 2)


def run_tower(
    layers: Sequence[Any], hidden: Tensor, outputs: Collection[int], salient: Collection[int], has_cls: bool
) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    """The hidden states numbered in `outputs` (0 is the input), and patch saliency in the `salient` layers."""
    states = {}
    saliency = {}
    last = max([*outputs, *salient])
    for index in range(last + 1):
        if index in outputs:
            states[index] = hidden
        if index in salient:
            attention = layers[index].self_attn
            normed = layers[index].layer_norm1(hidden)
            queries = split_heads(attention.q_proj(normed[:, :1] if has_cls else normed), attention.num_heads)
            keys = split_heads(attention.k_proj(normed), attention.num_heads)
            saliency[index] = patch_saliency(queries, keys)[:, int(has_cls) :]
        if index < last:
            hidden = layers[index](hidden, None)
    return states, saliency
