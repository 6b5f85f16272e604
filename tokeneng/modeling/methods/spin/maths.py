"""SPIN (Sarkar et al., arXiv 2505.16411): turn down the attention heads that attend least to the image."""

from typing import Any

import torch
from torch import Tensor

from ...attention import attention_scores, fused_attention
from ...features.steering import SteeredAttention
from ...method import Method
from ...settings import Depth
from ...tokens import Picture
from .settings import SpinSettings


def head_factors(query: Tensor, keys: Tensor, visual: Tensor, ratio: float, scale: float) -> Tensor:
    """1 for the heads whose scores over `visual` keys (batch, keys) sum highest, and `scale` for the others."""
    totals = (attention_scores(query, keys) * visual[:, None, None]).sum(dim=-1, keepdim=True)
    best = totals.topk(int(ratio * totals.shape[1]), dim=1).indices
    factors = torch.full_like(totals, scale).scatter(1, best, 1.0)
    return torch.where(visual.any(dim=1)[:, None, None, None], factors, 1.0)


class SpinAttention(SteeredAttention):
    @staticmethod
    def steer(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, gains: Tensor, settings: Any) -> Tensor:
        factors = head_factors(query, keys, gains, settings.ratio, settings.scale)
        return fused_attention(query, keys, values, mask) * factors.to(values.dtype)


class Spin(Method):
    settings_class = SpinSettings
    attention_class = SpinAttention

    def __init__(self, settings: SpinSettings, depth: Depth, feature_layer: int) -> None:
        super().__init__(settings, depth, feature_layer)
        self.steered = range(depth.decoder)

    def prepare(self, picture: Picture) -> dict[str, Tensor]:
        return {"gains": torch.ones_like(picture.patches, dtype=torch.float32)}
