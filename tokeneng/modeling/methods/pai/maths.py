"""PAI (Liu et al., arXiv 2407.21771): boost attention to the image, and guide away from the text-only answer."""

import torch
from torch import Tensor

from ...attention import attention_scores, grouped_product, masked_softmax
from ...features.contrast import Contrastive
from ...features.steering import SteeredAttention
from ...method import Call
from ...settings import Depth, Settings
from ...tokens import Picture, Tokens
from .settings import PaiSettings


class BoostAttention(SteeredAttention):
    @staticmethod
    def steer(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, gains: Tensor, _: Settings) -> Tensor:
        """A score s becomes s + gain |s|."""
        scores = attention_scores(query, keys)
        weights = masked_softmax(scores + gains[:, None, None] * scores.abs(), mask)
        return grouped_product(weights.to(values.dtype), values)


class Boost(Contrastive):
    """The boost and the guidance, for whichever gains `prepare` gives."""

    attention_class = BoostAttention
    settings: PaiSettings

    def __init__(self, settings: PaiSettings, depth: Depth, feature_layer: int) -> None:
        super().__init__(settings, depth, feature_layer)
        self.steered = range(settings.start_layer, settings.end_layer or depth.decoder)
        self.is_guided = settings.gamma > 1

    def contrast(self, call: Call) -> Tokens:
        return call.tokens._replace(positions=call.tokens.positions.masked_fill(call.tokens.visual, -1))

    def score(self, logits: Tensor, references: Tensor) -> Tensor:
        with_image, without = logits.log_softmax(dim=-1), references[:, 0].log_softmax(dim=-1)
        return without + self.settings.gamma * (with_image - without)


class Pai(Boost):
    settings_class = PaiSettings

    def prepare(self, picture: Picture) -> dict[str, Tensor]:
        return {"gains": torch.full_like(picture.patches, self.settings.alpha, dtype=torch.float32)}
