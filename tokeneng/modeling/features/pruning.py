"""Ranking visual tokens by the attention that a question pays them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..attention import Attention, attention_scores, by_modality, masked_softmax, rotate, visible
from ..decoder import DecoderLoop
from ..method import Method
from ..settings import Depth
from ..tokens import Picture, Tokens


@dataclass
class Row:
    """One prompt at the method's cut, without its padding."""

    loop: DecoderLoop
    index: int
    tokens: Tokens  # With the input of the cut's layer as their embeddings.
    previous: Tensor  # The input of the layer before.
    labelled: Tensor
    pictures: list[Picture]


def find_question(visual: Tensor, labelled: Tensor) -> Tensor:
    """Mark the text after the last visual token and before any answer, or else that visual token."""
    index = torch.arange(visual.shape[0], device=visual.device)
    last = (index * visual.long()).max()
    text = (index > last) & ((labelled & (index > last)).long().cumsum(dim=0) == 0)
    return text | ((index == last) & (text.long().sum() == 0))


def attention_paid(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """The attention probability that each key gets, summed over queries and averaged over heads, in float32."""
    return masked_softmax(attention_scores(queries.float(), keys.float()), mask).mean(dim=1).sum(dim=1)[0]


def best_per_image(scores: Tensor, images: Tensor, quotas: Tensor) -> Tensor:
    """Mark the `quotas[i]` best entries of each image i. `images` gives each entry's image, or -1."""
    order = scores.sort(descending=True, stable=True).indices
    members = images[order, None] == torch.arange(quotas.shape[0], device=images.device)
    chosen = (members & (members.long().cumsum(dim=0) <= quotas)).long().sum(dim=1)
    return torch.zeros_like(chosen).scatter(0, order, chosen) > 0


def kept_tokens(scores: Tensor, images: Tensor, quotas: Tensor, question: Tensor) -> Tensor:
    """Mark all text and each image's best tokens. A visual token that stands in for the question always stays."""
    return (images < 0) | best_per_image(scores.masked_fill(question, torch.inf), images, quotas)


def image_numbers(row: Row) -> Tensor:
    """Which of the row's images each token belongs to; -1 for text."""
    images = torch.full_like(row.tokens.positions[0], -1)
    counts = images.new_tensor([len(picture.embeds) for picture in row.pictures])
    images[row.tokens.visual[0]] = torch.repeat_interleave(counts)
    return images


class RankingAttention(Attention):
    def rank(self, row: Row, track_name: str, tokens: Tokens, question: Tensor) -> Tensor:
        """The attention that each of `tokens` would get from the question in this layer. No cache is written."""
        decoder, asked = row.loop.decoder, question.nonzero()[:, 0]
        normed = by_modality(decoder.layers[self.layer_idx].input_layernorm, tokens.embeds, tokens.visual)
        normed, positions = normed.to(asked.device), tokens.positions
        cos, sin = (part.to(asked.device) for part in decoder.rotary_emb(normed, positions))
        queries = self.project(self.q_proj, normed[:, asked], tokens.visual[:, asked]).to(asked.device)
        queries = rotate(queries, cos[:, asked], sin[:, asked])
        keys = rotate(self.project(self.k_proj, normed, tokens.visual).to(asked.device), cos, sin)
        if seen := row.loop.seen.get(track_name, 0):
            track, only = row.loop.request.tracks[track_name], slice(row.index, row.index + 1)
            keys = torch.cat([track.tapes[self.layer_idx].keys[only, :, :seen].to(keys), keys], dim=2)
            positions = torch.cat([track.positions[only, :seen], positions], dim=1)
        keys = keys.float()
        blocks = zip(queries.split(64, dim=2), (asked + seen).split(64), strict=True)  # These bound the memory.
        paid = [attention_paid(block, keys, visible(slots, positions, row.loop.window)) for block, slots in blocks]
        return torch.stack(paid).sum(dim=0)[seen:]


@torch.no_grad()
def prune(row: Row, question: Tensor, quotas: Tensor) -> Tensor:
    """The indices of the tokens that pass the cut, by the question's attention in the layer before it."""
    attention = row.loop.decoder.layers[row.loop.request.method.cut - 1].self_attn
    scores = attention.rank(row, "main", row.tokens._replace(embeds=row.previous), question)
    return kept_tokens(scores, image_numbers(row), quotas.to(scores.device), question).nonzero()[:, 0]


class Pruning(Method):
    """A method that rebuilds each prompt with an image at the decoder layer `settings.layer`."""

    attention_class = RankingAttention

    def __init__(self, settings: Any, depth: Depth, feature_layer: int) -> None:
        super().__init__(settings, depth, feature_layer)
        self.cut = settings.layer

    def rebuild(self, row: Row) -> tuple[Tokens, Tensor]:
        """One row's new tokens, and each one's index among the old (-1 if new)."""
        raise NotImplementedError

    def restructure(
        self, loop: DecoderLoop, tokens: Tokens, pictures: list[list[Picture]], labelled: Tensor
    ) -> tuple[Tokens, Tensor]:
        previous, rows = loop.states[self.cut - 1].to(tokens.embeds.device), []
        for index, own in enumerate(pictures):
            columns, only = tokens.real[index].nonzero()[:, 0], slice(index, index + 1)
            row = tokens.take(only, columns)
            if own:
                row, origin = self.rebuild(
                    Row(loop, index, row, previous[only, columns], labelled[index, columns], own)
                )
                columns = torch.where(origin >= 0, columns[origin], -1)
            rows.append((*row, columns[None]))
        length = max(row[0].shape[1] for row in rows)
        *parts, columns = (
            torch.cat([pad(one, (0, 0) * (one.dim() - 2) + (length - one.shape[1], 0), value=fill) for one in part])
            for part, fill in zip(zip(*rows, strict=True), (0, -1, 0, 0, -1), strict=True)
        )
        return Tokens(*parts), columns
