"""The loop over a CLIP or SigLIP tower. It stays on fused attention, and computes saliency on the side."""

from collections.abc import Collection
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


def run_tower(
    layers: Any, hidden: Tensor, outputs: Collection[int], salient: Collection[int], has_cls: bool
) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    """The hidden states numbered in `outputs` (0 is the input), and patch saliency in the `salient` layers."""
    states, saliency = {}, {}
    last = max([*outputs, *salient])
    for index in range(last + 1):
        if index in outputs:
            states[index] = hidden
        if index in salient:
            attention, normed = layers[index].self_attn, layers[index].layer_norm1(hidden)
            queries, keys = (
                part.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
                for part in (attention.q_proj(normed[:, :1] if has_cls else normed), attention.k_proj(normed))
            )
            saliency[index] = patch_saliency(queries, keys)[:, int(has_cls) :]
        if index < last:
            hidden = layers[index](hidden, None)
    return states, saliency
