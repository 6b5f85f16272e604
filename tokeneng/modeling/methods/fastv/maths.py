"""FastV (Chen et al., arXiv 2403.06764): drop the visual tokens that the prompt's last token attends to least."""

import torch
from torch import Tensor

from ...decoder import ALL, Row
from ...method import Method
from ...pruning import RankingAttention, find_question, prune
from ...settings import Depth
from ...tokens import Tokens
from .settings import FastVSettings


class FastV(Method):
    settings_class = FastVSettings
    attention_class = RankingAttention

    def __init__(self, settings: FastVSettings, depth: Depth, feature_layer: int) -> None:
        super().__init__(settings, depth, feature_layer)
        self.cut = settings.layer

    def restructure(self, row: Row) -> tuple[Tokens, Tensor]:
        question = find_question(row.tokens.visual[0], row.labelled)
        quotas = torch.tensor([round(self.settings.ratio * len(picture.embeds)) for picture in row.pictures])
        kept = prune(row, question & (question.cumsum(dim=0) == question.sum()), quotas)
        return row.tokens.take(ALL, kept), kept
