"""PAI (Liu et al., arXiv 2407.21771): boost attention to the image, and guide away from the text-only answer."""

from typing import Any

import torch
from torch import Tensor

from ...attention import Attention, attention_scores, grouped_product, masked_softmax
from ...features.guidance import Guided
from ...settings import Depth
from ...tokens import Picture, Tokens
from .settings import PaiSettings


def boosted_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, gains: Tensor) -> Tensor:
    """Attention in which a score s becomes s + gain |s|. `gains` is (batch, keys)."""
    scores = attention_scores(query, keys)
    weights = masked_softmax(scores + gains[:, None, None] * scores.abs(), mask)
    return grouped_product(weights.to(values.dtype), values)


class BoostAttention(Attention):
    def steer(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, gains: Tensor, settings: Any
    ) -> Tensor:
        return boosted_attention(query, keys, values, mask, gains)


class Boost(Guided):
    """The boost and the guidance, for whichever gains `prepare` gives."""

    attention_class = BoostAttention

    def __init__(self, settings: PaiSettings, depth: Depth, feature_layer: int) -> None:
        super().__init__(settings, depth, feature_layer)
        self.steered = range(settings.start_layer, settings.end_layer or depth.decoder)
        self.steers_prompt = settings.boost_first_token
        self.contrasts = settings.gamma > 1

    def contrast(self, tokens: Tokens, pictures: list[Picture]) -> Tokens:
        return tokens._replace(positions=tokens.positions.masked_fill(tokens.visual, -1))

    def score(self, logits: Tensor, references: Tensor) -> Tensor:
        with_image, without = logits.log_softmax(dim=-1), references[:, 0].log_softmax(dim=-1)
        return without + self.settings.gamma * (with_image - without)


class Pai(Boost):
    settings_class = PaiSettings

    def prepare(self, picture: Picture) -> dict[str, Tensor]:
        return {"gains": torch.full_like(picture.cells, self.settings.alpha, dtype=torch.float32)}
