"""Encoded images and embedded sequences."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass
class Picture:
    """One image after the vision tower. Nothing in it depends on the question."""

    embeds: Tensor  # (tokens, width)
    cells: Tensor  # (tokens,), as in `Plan`
    cells_per_crop: int
    saliency: dict[int, Tensor]  # By vision layer, each (crops, patches).
    distorted: Tensor | None = None  # The embeddings of a second, distorted copy,
    distorted_by: object = None  # and the settings that made it.


class Tokens(NamedTuple):
    """A batch of sequences. Each field starts with (batch, length)."""

    embeds: Tensor
    positions: Tensor  # -1 marks padding.
    visual: Tensor
    gains: Tensor

    @property
    def real(self) -> Tensor:
        return self.positions >= 0

    @property
    def length(self) -> int:
        return self.positions.shape[1]

    def take(self, rows: slice | Tensor, columns: slice | Tensor) -> "Tokens":
        return Tokens(*(part[rows, columns] for part in self))

    def join(self, other: "Tokens") -> "Tokens":
        return Tokens(*(torch.cat(parts, dim=1) for parts in zip(self, other, strict=True)))

    def compact(self) -> "Tokens":
        """The same rows, as short as they can be, with their padding on the left."""
        order = self.real.byte().argsort(dim=1, stable=True)[:, -max(1, int(self.real.sum(dim=1).max())) :]
        return self.take(torch.arange(len(order), device=order.device)[:, None], order)


def number(real: Tensor, start: Tensor | int) -> Tensor:
    """Consecutive positions from `start` for real tokens, and -1 for padding."""
    return torch.where(real, real.cumsum(dim=1) - 1 + start, -1)


def last_true(flags: Tensor) -> Tensor:
    """The index of each row's last True."""
    return flags.cumsum(dim=-1).argmax(dim=-1)
