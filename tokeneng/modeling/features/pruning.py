"""Ranking visual tokens by the attention that a question pays them, and running the upper layers on the best."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.models.llama.modeling_llama import rotate_half

from ..attention import MitigatedAttention, Segment, Step, attention_scores, fused_attention, masked_softmax, visible
from ..method import Call, Method
from ..settings import Depth
from ..tokens import ALL, Picture, Tokens, last_true
from .watching import LayerInputs, WatchedStep, watch_layers

PADDING = (0, -1, -1, 0, 0, -1)  # For the fields of `Tokens`, and a token's column.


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


@dataclass
class Row:
    """One prompt that has images, without its padding."""

    call: Call
    index: int
    columns: Tensor
    question: Tensor
    pictures: list[Picture]
    images: Tensor  # Which of `pictures` each token belongs to; -1 for text.
    scores: Tensor | None = None  # The question's attention to each token, in the layer before the cut.

    def best(self, quotas: Tensor) -> Tensor:
        """The indices of the tokens that pass the cut."""
        assert self.scores is not None
        return kept_tokens(self.scores, self.images, quotas.to(self.images), self.question).nonzero()[:, 0]


@dataclass
class RankedStep(WatchedStep):
    method: "Pruning"
    rows: list[Row] = field(default_factory=list)


class RankingAttention(MitigatedAttention):
    @torch.no_grad()
    def paid(self, queries: Tensor, keys: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        keys = keys.float()
        blocks = zip(queries.split(64, dim=2), slots.split(64), strict=True)  # These bound the memory.
        paid = [attention_paid(q, keys, visible(own, positions, self.window).to(keys.device)) for q, own in blocks]
        return torch.stack(paid).sum(dim=0).to(positions.device)

    def attend_segment(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, segment: Segment, step: Step
    ) -> Tensor:
        for row in step.rows if isinstance(step, RankedStep) and self.layer_idx + 1 == step.method.cut else ():
            asked = row.columns[row.question] - row.call.tokens.length  # From the end, as are the cached slots.
            only = slice(row.index, row.index + 1)
            scores = self.paid(queries[only, :, asked], keys[only], asked + keys.shape[2], segment.positions[only])
            row.scores = scores[-row.call.tokens.length :][row.columns]
        return fused_attention(queries, keys, values, mask)

    def rotated_heads(self, part: str, call: Call, tokens: Tokens, rotary: tuple[Tensor, Tensor]) -> Tensor:
        """Queries ("q") or keys ("k") alone, since the whole module would cost four times as much."""
        norm = call.model.text_decoder.layers[self.layer_idx].input_layernorm
        states = tokens.embeds
        for module in (norm, getattr(self, f"{part}_proj")):
            states = module(states, tokens.visual) if hasattr(module, "multiway") else module(states)
        states = getattr(self, f"{part}_norm", nn.Identity())(states.unflatten(-1, (-1, self.head_dim)).transpose(1, 2))
        cos, sin = (values[:, None].to(states.device) for values in rotary)
        return states * cos + rotate_half(states) * sin

    @torch.no_grad()
    def rank(self, row: Row, tokens: Tokens, asked: Tensor) -> Tensor:
        """The attention that each of `tokens` would get in this layer from the `asked` ones. No cache is written."""
        cos, sin = row.call.model.rotary(tokens, self.layer_idx)
        queries = self.rotated_heads("q", row.call, tokens.take(ALL, asked), (cos[:, asked], sin[:, asked]))
        keys = self.rotated_heads("k", row.call, tokens, (cos, sin))
        positions = tokens.positions
        sequence = row.call.request.sequences.get("pruned")
        if sequence and (seen := sequence.slots.get_seq_length()):
            keys = torch.cat([sequence.layers[self.layer_idx].keys[row.index, None, :, :seen].to(keys), keys], dim=2)
            positions = torch.cat([sequence.positions[row.index, None, :seen], positions], dim=1)
        slots = asked + positions.shape[1] - tokens.length
        return self.paid(self.rescale(queries), keys, slots, positions)[-tokens.length :]


class ReachedCut(Exception):
    """Ends a pass that only the layers below the cut need."""


@dataclass
class PrunedPass:
    """One call's way through the layers. From the cut on they get other tokens, and a step of their own."""

    method: "Pruning"
    call: Call
    rows: list[Row]
    head: Tensor | None = None  # What the columns that all rows share have become at the cut.
    upper: Step | None = None
    columns: Tensor | None = None  # Where each of the upper step's tokens stands in the call; -1 if it is new.

    def pause(self, index: int, hidden: Tensor, _: dict[str, Any]) -> None:
        if index == self.method.cut:
            self.head = hidden
            raise ReachedCut

    def enter(self, index: int, hidden: Tensor, options: dict[str, Any]) -> LayerInputs | None:
        if index == self.method.cut:
            self.upper = self.call.step(self.restructure(hidden), "pruned")
            hidden = self.upper.tokens.embeds
        if index < self.method.cut or self.upper is None:
            return None
        if self.rows:
            options = options | {"position_embeddings": self.call.model.rotary(self.upper.tokens, index)}
        return (hidden,), options | {"step": self.upper}

    def restructure(self, hidden: Tensor) -> Tokens:
        if self.head is not None:
            hidden = torch.cat([self.head.expand(len(hidden), -1, -1), hidden], dim=1)
        tokens = self.call.tokens._replace(embeds=hidden.to(self.call.tokens.embeds.device))
        if not self.rows:
            return tokens
        with_images = {row.index: row for row in self.rows}
        rebuilt = []
        for index, real in enumerate(tokens.real):
            columns = real.nonzero()[:, 0]
            own = tokens.take(slice(index, index + 1), columns)
            if index in with_images:
                own, origins = self.method.rebuild(with_images[index], own)
                columns = torch.where(origins >= 0, columns[origins], -1)
            rebuilt.append((*own, columns[None]))
        length = max(row[0].shape[1] for row in rebuilt)
        *parts, self.columns = (
            torch.cat([pad(one, (0, 0) * (one.dim() - 2) + (length - one.shape[1], 0), value=fill) for one in part])
            for part, fill in zip(zip(*rebuilt, strict=True), PADDING, strict=True)
        )
        return Tokens(*parts)

    def run(self) -> Tensor:
        call = self.call
        shared = min(call.shared, int(last_true(call.tokens.visual).min()) + 1) if call.shared else 0
        if shared:
            with suppress(ReachedCut):
                head = call.tokens.take(slice(1), slice(shared))
                call.model.decode(call.step(head, kind=WatchedStep, enter=self.pause))
            call.repeat_first_row()
        step = call.step(call.tokens.take(ALL, slice(shared, None)), kind=RankedStep, enter=self.enter, rows=self.rows)
        output = call.model.decode(step, call.hidden_states)
        if self.columns is None:
            return output
        old = self.columns >= 0
        return torch.zeros_like(call.tokens.embeds).index_put((old.nonzero()[:, 0], self.columns[old]), output[old])


class Pruning(Method):
    """A method that rebuilds each prompt with an image at the decoder layer `settings.layer`."""

    attention_class = RankingAttention
    install = staticmethod(watch_layers)

    def __init__(self, settings: Any, depth: Depth, feature_layer: int) -> None:
        super().__init__(settings, depth, feature_layer)
        self.cut: int = settings.layer

    def cached_layers(self) -> dict[str, range]:
        return {"main": range(self.cut), "pruned": range(self.cut, self.depth.decoder)}

    def question(self, visual: Tensor, labelled: Tensor) -> Tensor:
        return find_question(visual, labelled)

    def rebuild(self, row: Row, tokens: Tokens) -> tuple[Tokens, Tensor]:
        """One row's new tokens, and each one's index among the old (-1 if new)."""
        raise NotImplementedError

    def open_row(self, call: Call, index: int) -> Row:
        columns = call.tokens.real[index].nonzero()[:, 0]
        images = call.tokens.images[index, columns]
        visual = images >= 0
        labelled = torch.zeros_like(visual) if call.labels is None else call.labels.to(columns)[index, columns] != -100
        numbers, images[visual] = images[visual].unique_consecutive(return_inverse=True)
        pictures = [call.request.pictures[number] for number in numbers]
        return Row(call, index, columns, self.question(visual, labelled), pictures, images)

    def run(self, call: Call) -> Tensor:
        indices = [] if call.generated else call.tokens.visual.any(dim=1).nonzero()[:, 0].tolist()
        return PrunedPass(self, call, [self.open_row(call, index) for index in indices]).run()
