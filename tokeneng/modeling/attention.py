"""What happens between a stock attention module's projections."""

import copy
import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedConfig

from .cache import CacheLayer, Request
from .tokens import Tokens

if TYPE_CHECKING:
    from .method import Method


def visible(slots: Tensor, positions: Tensor, window: int | None) -> Tensor:
    """Which keys the queries at `slots` see, as (batch, 1, queries, keys). Padding sees itself, to stay finite."""
    keys = torch.arange(positions.shape[1], device=positions.device)
    mask = (keys <= slots[:, None]) & (positions[:, None] >= 0)
    if window:
        mask = mask & (positions[:, slots, None] - positions[:, None] < window)
    return (mask | (keys == slots[:, None]))[:, None]


@dataclass
class Segment:
    """One sequence's new tokens within a step, and all the keys that they may attend to."""

    columns: slice | Tensor
    length: int
    layers: dict[int, CacheLayer] | None
    positions: Tensor  # These three are (batch, keys).
    images: Tensor
    gains: Tensor
    is_padded: bool
    generated: bool
    masks: dict[int | None, Tensor | None] = field(default_factory=dict)  # By sliding window.
    borrowed: int = 0  # How many of its first tokens belong to an earlier segment, which gives their output.

    @classmethod
    def open(cls, request: Request, name: str, tokens: Tokens, generated: bool) -> "Segment":
        """Record new tokens in one of the request's sequences."""
        columns = slice(tokens.length)
        if not (sequence := request.sequences.get(name)):
            facts = tokens.positions, tokens.images, tokens.gains
            return cls(columns, tokens.length, None, *facts, not tokens.real.all(), generated)
        facts = sequence.append(tokens, generated, request.room)
        is_padded = sequence.is_padded or (generated and sequence.slots.is_compileable)
        return cls(columns, tokens.length, sequence.layers, *facts, is_padded, generated)

    def new_slots(self) -> Tensor:
        total = self.positions.shape[1]
        return torch.arange(total - self.length, total, device=self.positions.device)

    def make_mask(self, window: int | None) -> Tensor | None:
        """None where attention is plainly causal."""
        if self.generated:
            mask = self.positions >= 0
            if window:
                mask = mask & (self.positions.amax(dim=1, keepdim=True) - self.positions < window)
            return mask[:, None, None] if window or self.is_padded else None
        has_past = self.length < self.positions.shape[1]
        if self.is_padded or has_past or (window and self.positions.max() >= window):
            return visible(self.new_slots(), self.positions, window)
        return None


@dataclass
class Step:
    """One pass through the decoder. Its segments lie end to end, so that they share each read of the weights."""

    method: "Method"
    tokens: Tokens
    segments: list[Segment]
    room: int = 0
    predicts: bool = True  # Whether it reaches the token whose output gives the next one.
    attentions: list[Tensor] | None = None
    attended: bool = False


def grouped_product(heads: Tensor, shared: Tensor) -> Tensor:
    """`heads @ shared`, where groups of heads share one matrix, without copying it for each."""
    batch, count, rows, width = heads.shape
    if count == shared.shape[1]:  # Traced to ONNX, the idle reshapes would run for each token.
        return heads @ shared
    return (heads.reshape(batch, shared.shape[1], -1, width) @ shared).reshape(batch, count, rows, -1)


def attention_scores(queries: Tensor, keys: Tensor) -> Tensor:
    queries = queries * queries.shape[-1] ** -0.5
    if keys.dtype != torch.bfloat16:
        return grouped_product(queries, keys.transpose(2, 3)).float()
    groups = queries.reshape(*keys.shape[:2], -1, keys.shape[3])  # A CPU is slow to transpose bfloat16 keys.
    return (keys @ groups.mT).mT.reshape(*queries.shape[:3], -1).float()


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


class MitigatedAttention(nn.Module):
    """Mixed into a stock attention module, whose projections, norms and rotary embedding stay its own."""

    config: PreTrainedConfig
    layer_idx: int
    head_dim: int
    scaling: float

    @property
    def window(self) -> int | None:
        is_mistral = self.config.model_type == "mistral"
        return self.config.sliding_window if is_mistral else getattr(self, "sliding_window", None)

    def rescale(self, queries: Tensor) -> Tensor:
        """For a family whose scores are not divided by the root of the heads' width."""
        return queries

    def make_mask(self, segment: Segment) -> Tensor | None:
        return segment.make_mask(self.window)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, step: Step | None) -> Tensor:
        if step is None:
            raise ValueError("The decoder alone would skip the mitigation. Call the whole model, or its `model`.")
        step.attended = True
        outputs: list[Tensor] = []
        for segment in step.segments:
            q, k, v = (part[:, :, segment.columns] for part in (self.rescale(queries), keys, values))
            if segment.layers is not None:
                k, v = segment.layers[self.layer_idx].append(k, v, segment.generated, step.room)
            if self.window not in segment.masks:
                segment.masks[self.window] = self.make_mask(segment)
            mask = segment.masks[self.window]
            mask = None if mask is None else mask.to(q.device)
            if step.attentions is not None and not outputs:
                whole = visible(segment.new_slots(), segment.positions, self.window) if mask is None else mask
                step.attentions.append(masked_softmax(attention_scores(q, k), whole.to(q.device)).to(q.dtype))
            outputs.append(self.attend_segment(q, k, v, mask, segment, step)[:, :, segment.borrowed :])
        return (torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]).transpose(1, 2)

    def attend_segment(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, segment: Segment, step: Step
    ) -> Tensor:
        """What a method overrides. The tensors are (batch, heads, tokens, width)."""
        return fused_attention(queries, keys, values, mask)


def hand_over(module: MitigatedAttention, *inputs: Tensor, **options: Step) -> tuple[Tensor, None]:
    queries, keys, values, *_ = inputs
    return module.attend(queries, keys, values, options.get("step")), None


@functools.cache
def combined_class(name: str, *bases: type) -> type:
    """A class made at run time has no name to be found by, so it is pickled as its bases."""

    def reduce(self: nn.Module, _: int) -> tuple[object, ...]:
        return blank_module, (name, *bases), self.__getstate__()

    return type(name, bases, {"__reduce_ex__": reduce, "__module__": bases[-1].__module__})


def blank_module(name: str, *bases: type) -> nn.Module:
    return object.__new__(combined_class(name, *bases))


def mix_into(module: object, name: str, *mixins: type) -> None:
    bases: tuple[type, ...] = (*mixins, type(module))
    module.__class__ = combined_class(name, *bases)


def mitigate(attention: MitigatedAttention, *mixins: type) -> None:
    """Make a stock module an instance of the method's class. Its own config keeps others from switching it back."""
    mix_into(attention, mixins[-1].__name__, *mixins)
    attention.config = copy.copy(attention.config)
    attention.config._attn_implementation = "mitigated"


AttentionInterface.register("mitigated", hand_over)
