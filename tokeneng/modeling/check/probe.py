"""Reading many short continuations of a cached prompt in one pass, with the method off and the cache untouched."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..attention import Segment, Step
from ..cache import CacheLayer, Request
from ..method import Method
from ..settings import Settings


class Tree(NamedTuple):
    """Token sequences in which a common beginning stands once."""

    tokens: list[int]
    paths: list[list[int]]  # For each token, the indices of those before it, and its own.
    ends: list[int]  # Each sequence's last token.


def plant_tree(sequences: Sequence[Sequence[int]]) -> Tree:
    tree = Tree([], [], [])
    nodes: dict[tuple[int, ...], int] = {}
    for sequence in sequences:
        path: list[int] = []
        for token in sequence:
            node = nodes.setdefault((*path[-1:], token), len(nodes))
            path = [*path, node]
            if node == len(tree.tokens):
                tree.tokens.append(token)
                tree.paths.append(path)
        tree.ends.append(path[-1])
    return tree


class Borrowed(NamedTuple):
    """Some slots of one row of a cache layer, which can be read and not written."""

    layer: CacheLayer
    row: int
    slots: Tensor

    @property
    def buffers(self) -> list[Tensor]:
        return [buffer[self.row, None] for buffer in self.layer.buffers]

    def take(self, part: Tensor) -> Tensor:
        return part[self.row, None].index_select(2, self.slots.to(part.device))

    def append(self, keys: Tensor, values: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        return torch.cat([self.take(self.layer.keys), keys], 2), torch.cat([self.take(self.layer.values), values], 2)


@dataclass(kw_only=True)
class TreeSegment(Segment):
    tree: Tree

    def make_mask(self, window: int | None) -> Tensor:
        on_path = torch.zeros(self.length, self.length, dtype=torch.bool)
        for node, path in enumerate(self.tree.paths):
            on_path[node, path] = True
        positions = self.positions[0]
        mask = pad(on_path, (len(positions) - self.length, 0), value=True).to(positions.device)
        if window:
            mask &= positions[-self.length :, None] - positions < window
        return mask[None, None]


def next_logits(model: Any, request: Request, row: int, last_slot: int, sequences: Sequence[Sequence[int]]) -> Tensor:
    """The logits after each sequence, were it alone to follow `last_slot` of a row of an unpruned cache."""
    if model.is_recurrent and len(sequences) > 1:  # A state cannot branch within one pass.
        return torch.cat([next_logits(model, request, row, last_slot, [one]) for one in sequences])
    cached = request.sequences["main"]
    tree = plant_tree(sequences)
    slots = (cached.positions[row, : last_slot + 1] >= 0).nonzero()[:, 0]
    held = cached.positions[row, slots]
    tokens = model.embed(slots.new_tensor([tree.tokens]), None, [], request)
    tokens = tokens._replace(positions=held[-1] + slots.new_tensor([[len(path) for path in tree.paths]]))

    layers: Any = {index: Borrowed(layer, row, slots) for index, layer in cached.layers.items()}
    positions = torch.cat([held[None], tokens.positions], dim=1)
    facts = positions, torch.full_like(positions, -1), torch.zeros_like(positions)
    segment = TreeSegment(slice(None), tokens.length, layers, *facts, is_padded=False, generated=False, tree=tree)
    hidden = model.decode(Step(Method(Settings(), request.method.depth, 0), tokens, [segment]))
    return model.get_output_embeddings()(hidden[0, tree.ends]).float()
