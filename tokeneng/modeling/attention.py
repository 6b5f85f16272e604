"""The decoder's attention, which a method subclasses."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .cache import Tape
from .method import Method


@dataclass
class View:
    """What one sequence's new tokens may attend to."""

    length: int  # How many of the packed rows are its queries.
    borrowed: int  # How many of the first sequence's rows also start this one.
    tapes: dict[int, Tape] | None
    mask: Tensor | None  # (batch, 1, queries, slots); None is plainly causal.
    gains: Tensor  # (batch, slots)
    steered: Tensor | None  # The query to steer in each row.


@dataclass
class Step:
    """One pass through some layers. Its sequences lie end to end, so that they share each read of the weights."""

    method: Method
    views: list[View]
    visual: Tensor | None  # None where no token is visual.
    generated: bool
    room: int
    attentions: list[Tensor] | None


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of states (batch, heads, length, width)."""
    first, second = states.chunk(2, dim=-1)
    return states * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


def visible(slots: Tensor, positions: Tensor, window: int | None) -> Tensor:
    """Which keys the queries at `slots` see, as (batch, 1, queries, keys). Padding sees itself, to stay finite."""
    keys = torch.arange(positions.shape[1], device=positions.device)
    mask = (keys <= slots[:, None]) & (positions[:, None] >= 0)
    if window:
        mask = mask & (positions[:, slots, None] - positions[:, None] < window)
    return (mask | (keys == slots[:, None]))[:, None]


def grouped_product(heads: Tensor, shared: Tensor) -> Tensor:
    """`heads @ shared`, where groups of heads share one matrix, without copying it for each."""
    batch, count, rows, width = heads.shape
    if count == shared.shape[1]:  # Traced to ONNX, the idle reshapes would run for each token.
        return heads @ shared
    return (heads.reshape(batch, shared.shape[1], -1, width) @ shared).reshape(batch, count, rows, -1)


def attention_scores(queries: Tensor, keys: Tensor) -> Tensor:
    return grouped_product(queries * queries.shape[-1] ** -0.5, keys.transpose(2, 3)).float()


def masked_softmax(scores: Tensor, mask: Tensor | None) -> Tensor:
    return (scores if mask is None else scores + torch.where(mask, 0.0, -torch.inf)).softmax(dim=-1)


def fused_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    batch, heads, rows, width = queries.shape
    if rows == 1:  # The heads that share keys become rows of one product.
        queries = queries.reshape(batch, keys.shape[1], -1, width)
    elif heads > keys.shape[1]:
        keys, values = (part.repeat_interleave(heads // part.shape[1], dim=1) for part in (keys, values))
    output = scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None and rows > 1)
    return output.reshape(batch, heads, rows, width)


def by_modality(module: Any, states: Tensor, visual: Tensor | None) -> Tensor:
    """Call a norm or a projection, which in some families has other weights for visual tokens."""
    return module(states, visual) if getattr(module, "has_modalities", False) else module(states)


class Attention(torch.nn.Module):
    """Causal attention over a stock layer's projections, under their own names."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.layer_idx, self.head_dim = stock.layer_idx, stock.head_dim
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = stock.q_proj, stock.k_proj, stock.v_proj, stock.o_proj

    def project(self, projection: Any, states: Tensor, visual: Tensor | None) -> Tensor:
        return by_modality(projection, states, visual).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], step: Step | None = None, **_: Any
    ) -> tuple[Tensor, None]:
        if step is None:
            raise ValueError("The decoder alone would skip the mitigation. Call the whole model instead.")
        queries = rotate(self.project(self.q_proj, hidden_states, step.visual), *position_embeddings)
        keys = rotate(self.project(self.k_proj, hidden_states, step.visual), *position_embeddings)
        values = self.project(self.v_proj, hidden_states, step.visual)
        outputs, start = [], 0
        for view in step.views:
            own = slice(start, start + view.length)
            k, v = (
                torch.cat([part[:, :, : view.borrowed], part[:, :, own]], dim=2) if view.borrowed else part[:, :, own]
                for part in (keys, values)
            )
            if view.tapes is not None:
                k, v = view.tapes[self.layer_idx].append(k, v, step.generated, step.room)
            outputs.append(self.attend(queries[:, :, own], k, v, view, step).transpose(1, 2).flatten(2))
            start += view.length
        return self.o_proj(torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]), None

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, view: View, step: Step) -> Tensor:
        mask = None if view.mask is None else view.mask.to(queries.device)
        if step.attentions is not None and view is step.views[0]:
            step.attentions.append(masked_softmax(attention_scores(queries, keys), mask).to(queries.dtype))
        if view.steered is None or self.layer_idx not in step.method.steered:
            return fused_attention(queries, keys, values, mask)
        gains, settings = view.gains.to(queries.device), step.method.settings
        if step.generated:
            return self.steer(queries, keys, values, mask, gains, settings)
        index = view.steered.to(queries.device)[:, None, None, None]
        last_mask = None if mask is None else mask.take_along_dim(index, dim=2)
        last = self.steer(queries.take_along_dim(index, dim=2), keys, values, last_mask, gains, settings)
        return fused_attention(queries, keys, values, mask).scatter(2, index.expand_as(last), last)

    def steer(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, gains: Tensor, settings: Any
    ) -> Tensor:
        """The method's attention for one query (batch, heads, 1, width) in each row."""
        raise NotImplementedError
