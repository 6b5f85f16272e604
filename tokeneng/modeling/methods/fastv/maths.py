"""FastV (Chen et al., arXiv 2403.06764): drop the visual tokens that the prompt's last token attends to least."""

import torch
from torch import Tensor

from ...decoder import ALL
from ...features.pruning import Pruning, Row, find_question, prune
from ...tokens import Tokens
from .settings import FastVSettings


class FastV(Pruning):
    settings_class = FastVSettings

    def rebuild(self, row: Row) -> tuple[Tokens, Tensor]:
        question = find_question(row.tokens.visual[0], row.labelled)
        quotas = torch.tensor([round(self.settings.ratio * len(picture.embeds)) for picture in row.pictures])
        kept = prune(row, question & (question.cumsum(dim=0) == question.sum()), quotas)
        return row.tokens.take(ALL, kept), kept
