"""PAINT (Arif et al., arXiv 2501.12206): PAI's boost, on the tokens that the vision tower attends to most."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...settings import Depth
from ...tokens import Picture
from ..pai.maths import Boost
from .settings import PaintSettings


def top_share(saliency: Tensor, share: float) -> Tensor:
    """Mark the floor(share x patches) most salient patches of each crop."""
    marks, count = torch.zeros_like(saliency), int(share * saliency.shape[1])
    return (marks.scatter(1, saliency.topk(count).indices, 1.0) if count else marks) > 0


def outliers(saliency: Tensor) -> Tensor:
    """Mark the patches above Q3 + 1.5 (Q3 - Q1) in each crop."""
    ordered, last = saliency.sort().values, saliency.shape[1] - 1
    q1, q3 = (
        ordered[:, int(at), None].lerp(ordered[:, min(int(at) + 1, last), None], at % 1)
        for at in (0.25 * last, 0.75 * last)
    )
    return saliency > q3 + 1.5 * (q3 - q1)


class Paint(Boost):
    settings_class = PaintSettings
    settings: PaintSettings

    def __init__(self, settings: PaintSettings, depth: Depth, feature_layer: int) -> None:
        super().__init__(settings, depth, feature_layer)
        self.saliency_layers = (0, feature_layer if settings.summary_layer is None else settings.summary_layer)

    def select(self, picture: Picture) -> tuple[Tensor, Tensor]:
        """Which of a picture's tokens are local tokens, and which are summary tokens."""
        early, late = (picture.saliency[layer] for layer in self.saliency_layers)
        share = self.settings.summary_ratio
        summary = outliers(late) if share is None else top_share(late, share)
        kinds = torch.where(summary, 2, top_share(early, self.settings.ratio).long())
        # A CLS token (in front) and newline tokens (patch -1) are no patches, and get no gain.
        kinds = pad(pad(kinds, (picture.patches_per_crop - kinds.shape[1], 0)).flatten(), (0, 1))[picture.patches]
        return kinds == 1, kinds == 2

    def prepare(self, picture: Picture) -> dict[str, Tensor]:
        local, summary = self.select(picture)
        return {"gains": local.float() * self.settings.alpha + summary.float() * self.settings.beta}
