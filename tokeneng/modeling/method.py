"""The places where a method can act."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList

from .attention import MitigatedAttention, Segment, Step
from .cache import Request
from .layout import Plan
from .settings import Depth, Settings
from .tokens import ALL, Picture, Tokens

if TYPE_CHECKING:
    from .model import MitigatedModel


@dataclass
class Call:
    """One `forward`: its new tokens, and what else it asks for."""

    model: "MitigatedModel"
    request: Request
    tokens: Tokens
    generated: bool
    labels: Tensor | None = None
    shared: int = 0  # How many leading columns are the same in all rows, and are computed once.
    attentions: list[Tensor] | None = None
    hidden_states: list[Tensor] | None = None
    references: list[Tensor] = field(default_factory=list)  # States (batch, 1, width) for guidance to contrast with.

    def step(self, tokens: Tokens, name: str = "main", kind: type[Step] | None = None, **fields: Any) -> Step:
        kind = kind or Step  # torch 2.11 cannot compile a class that is a default argument.
        segment = Segment.open(self.request, name, tokens, self.generated)
        return kind(self.request.method, tokens, [segment], self.request.room, attentions=self.attentions, **fields)

    def repeat_first_row(self) -> None:
        for layer in self.request.sequences["main"].layers.values():
            layer.batch_repeat_interleave(len(self.tokens.embeds))


class Method:
    """The base model's behaviour. A method overrides what it changes, and keeps no state but its settings."""

    settings_class: ClassVar[type[Settings]] = Settings
    attention_class: ClassVar[type[MitigatedAttention]] = MitigatedAttention

    def __init__(self, settings: Settings, depth: Depth, feature_layer: int) -> None:
        self.settings = settings
        self.depth = depth
        self.saliency_layers: tuple[int, ...] = ()  # Vision layers whose attention `prepare` reads.
        self.steered = range(0)  # Decoder layers whose attention uses the `gains` from `prepare`.

    @staticmethod
    def install(layers: nn.ModuleList) -> None:
        """Add any hooks to a new model's decoder layers."""

    def cached_layers(self) -> dict[str, range]:
        return {"main": range(self.depth.decoder)}

    def complete(
        self, model: "MitigatedModel", pictures: list[Picture], pixels: list[Tensor], plans: list[Plan]
    ) -> None:
        """Add what else the method needs to one prompt's pictures."""

    def can_use(self, picture: Picture) -> bool:
        """Whether a picture holds all that this method needs."""
        return set(self.saliency_layers) <= set(picture.saliency)

    def prepare(self, picture: Picture) -> dict[str, Tensor]:
        """What the method derives from an image alone."""
        return {}

    def run(self, call: Call) -> Tensor:
        """The decoder's output for each of the call's tokens."""
        if not call.shared:
            return self.run_part(call, ALL, ALL)
        head = self.run_part(call, slice(1), slice(call.shared))
        call.repeat_first_row()
        tail = self.run_part(call, ALL, slice(call.shared, None))
        return torch.cat([head.expand(len(tail), -1, -1), tail], dim=1)

    def run_part(self, call: Call, rows: slice, columns: slice) -> Tensor:
        step = call.step(call.tokens.take(rows, columns), predicts=columns.stop is None)
        return call.model.decode(step, call.hidden_states)

    def wrap_processors(self, request: Request, others: LogitsProcessorList, beams: bool) -> LogitsProcessorList:
        """The logits processors for `generate`, given those that it would use."""
        return others
