"""Reading many short continuations of a cached prompt in one pass, with the method off and the cache untouched."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..attention import Step, View
from ..cache import Request
from ..decoder import attention_window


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
    """Some slots of one row of a cache layer, in the place of a tape."""

    tape: Any
    row: int
    slots: Tensor

    def take(self, part: Tensor) -> Tensor:
        return part[self.row, None].index_select(2, self.slots.to(part.device))

    def append(self, keys: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return torch.cat([self.take(self.tape.keys), keys], 2), torch.cat([self.take(self.tape.values), values], 2)


def next_logits(model: Any, request: Request, row: int, last_slot: int, sequences: Sequence[Sequence[int]]) -> Tensor:
    """The logits after each sequence, were it alone to follow `last_slot` of a row of an unpruned cache."""
    decoder, track, tree = model.text_decoder, request.tracks["main"], plant_tree(sequences)
    slots = (track.positions[row, : last_slot + 1] >= 0).nonzero()[:, 0]
    held = track.positions[row, slots]
    positions = held[-1] + slots.new_tensor([len(path) for path in tree.paths])

    on_path = torch.zeros(len(tree.tokens), len(tree.tokens), dtype=torch.bool)
    for node, path in enumerate(tree.paths):
        on_path[node, path] = True
    mask = pad(on_path, (len(slots), 0), value=True).to(slots.device)
    if window := attention_window(decoder):
        mask &= positions[:, None] - torch.cat([held, positions]) < window

    tapes: Any = {index: Borrowed(tape, row, slots) for index, tape in track.tapes.items()}
    view = View(len(tree.tokens), 0, tapes, mask[None, None], gains=torch.zeros(0), steered=None)
    step = Step(request.method, [view], visual=None, generated=False, room=0, attentions=None)
    hidden = decoder.embed_tokens(slots.new_tensor([tree.tokens]))
    rotary = decoder.rotary_emb(hidden, positions[None])
    for layer in decoder.layers:
        hidden = layer(hidden, position_embeddings=rotary, step=step)
    return model.lm_head(decoder.norm(hidden[0, tree.ends])).float()
