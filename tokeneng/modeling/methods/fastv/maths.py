"""FastV (Chen et al., arXiv 2403.06764): drop the visual tokens that the prompt's last token attends to least."""

import torch
from torch import Tensor

from ...features.pruning import Pruning, Row, find_question
from ...tokens import ALL, Tokens
from .settings import FastVSettings


class FastV(Pruning):
    settings_class = FastVSettings
    settings: FastVSettings

    def question(self, visual: Tensor, labelled: Tensor) -> Tensor:
        whole = find_question(visual, labelled)
        return whole & (whole.cumsum(dim=0) == whole.sum())

    def rebuild(self, row: Row, tokens: Tokens) -> tuple[Tokens, Tensor]:
        kept = row.best(torch.tensor([round(self.settings.ratio * len(picture.embeds)) for picture in row.pictures]))
        return tokens.take(ALL, kept), kept
