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
    ranks = saliency.sort(descending=True, stable=True).indices.sort().indices
    return ranks < torch.sym_int(share * saliency.shape[1])


def outliers(saliency: Tensor) -> Tensor:
    """Mark the patches above Q3 + 1.5 (Q3 - Q1) in each crop."""
    ordered = saliency.sort().values
    quarters = torch.tensor([1, 3], device=saliency.device) * (saliency.shape[1] - 1)
    below, above = ordered[:, quarters // 4], ordered[:, (quarters + 3) // 4]
    q1, q3 = below.lerp(above, quarters % 4 / 4).split(1, dim=1)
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
