"""Encoded images and embedded sequences."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

ALL = slice(None)


@dataclass(eq=False)
class Picture:
    """One image after the vision tower."""

    embeds: Tensor  # (tokens, width)
    patches: Tensor  # (tokens,), as in `Plan`
    patches_per_crop: int
    saliency: dict[int, Tensor]  # By vision layer, each (crops, patches).
    extras: Tensor | None = None  # (tokens, n): what else the family's decoder needs of each token.
    distorted: tuple[object, "Picture"] | None = None  # A second copy, after the settings that made it.


class Tokens(NamedTuple):
    """A batch of sequences. Each field starts with (batch, length)."""

    embeds: Tensor
    positions: Tensor  # -1 marks padding.
    images: Tensor  # Which of the request's pictures a token belongs to; -1 for text.
    gains: Tensor
    extras: Tensor

    @property
    def real(self) -> Tensor:
        return self.positions >= 0

    @property
    def visual(self) -> Tensor:
        return self.images >= 0

    @property
    def length(self) -> int:
        return self.positions.shape[1]

    def goes_back(self) -> bool:
        return bool((self.real & (self.positions < self.positions.cummax(dim=1).values)).any())

    def take(self, rows: slice | Tensor, columns: slice | Tensor) -> "Tokens":
        return Tokens(*(part[rows, columns] for part in self))

    def join(self, other: "Tokens") -> "Tokens":
        return Tokens(*(torch.cat(parts, dim=1) for parts in zip(self, other, strict=True)))


def last_true(flags: Tensor) -> Tensor:
    """The index of each row's last True."""
    return flags.cumsum(dim=-1).argmax(dim=-1)
