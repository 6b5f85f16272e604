"""Reading many short continuations of a cached prompt in one pass, with the method off and the cache untouched."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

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


def tree_mask(tree: Tree, positions: Tensor, window: int | None) -> Tensor:
    """What each token of a prompt and of the tree after it may attend to."""
    start = len(positions) - len(tree.tokens)
    mask = torch.ones(len(positions), len(positions), dtype=torch.bool).tril()
    mask[start:, start:] = False
    for node, path in enumerate(tree.paths):
        mask[start + node, start:][path] = True
    mask = mask.to(positions.device)
    return mask & (positions[:, None] - positions < window) if window else mask


def next_logits(model: Any, request: Request, row: int, last_slot: int, sequences: Sequence[Sequence[int]]) -> Tensor:
    """The logits after each sequence, were it alone to follow `last_slot` of a row of the cache."""
    decoder, main, tree = model.text_decoder, request.tracks["main"], plant_tree(sequences)
    slots = (main.positions[row, : last_slot + 1] >= 0).nonzero()[:, 0]
    positions = main.positions[row, slots]
    positions = torch.cat([positions, positions[-1] + slots.new_tensor([len(path) for path in tree.paths])])
    visual = torch.cat([main.visual[row, slots], slots.new_zeros(len(tree.tokens), dtype=torch.bool)])
    mask = tree_mask(tree, positions, attention_window(decoder))

    def run_layers(layers: range, hidden: Tensor, tapes: Any) -> Tensor:
        own = slice(-hidden.shape[1], None)
        view = View(hidden.shape[1], 0, tapes, mask[None, None, own], torch.zeros(0), None)
        step = Step(request.method, [view], visual[None, own], False, 0, None)
        rotary = decoder.rotary_emb(hidden, positions[None, own])
        for index in layers:
            hidden = decoder.layers[index](hidden, position_embeddings=rotary, step=step)
        return hidden

    borrowed = {index: Borrowed(tape, row, slots) for index, tape in main.tapes.items()}
    hidden = run_layers(range(request.method.cut), decoder.embed_tokens(slots.new_tensor([tree.tokens])), borrowed)
    if unpruned := request.tracks.get("unpruned"):  # Above a cut the cache lacks tokens, so the prompt is read again.
        prompt = unpruned.slots.keys[row, :, slots]
        upper = range(request.method.cut, request.method.depth.decoder)
        hidden = run_layers(upper, torch.cat([prompt, hidden.to(prompt.device)], dim=1), None)
    return model.lm_head(decoder.norm(hidden[0, -len(tree.tokens) :][tree.ends])).float()
