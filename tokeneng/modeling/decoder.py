"""The decoder loop."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .attention import Step, View, visible
from .cache import Request
from .tokens import Picture, Tokens, last_true, number

ALL = slice(None)


def attention_window(decoder: Any) -> int | None:
    return decoder.config.sliding_window if decoder.config.model_type == "mistral" else None


@dataclass
class DecoderLoop:
    """One call's run through the layers."""

    decoder: Any
    request: Request
    generated: bool
    kept: set[int]  # The layers whose inputs `states` keeps.
    attentions: list[Tensor] | None
    states: dict[int, Tensor] = field(default_factory=dict)
    contrast_state: Tensor | None = None  # The contrast sequence's last output.
    seen: dict[str, int] = field(default_factory=dict)  # Each track's slots before this call.

    @property
    def window(self) -> int | None:
        return attention_window(self.decoder)

    def open_view(self, name: str, tokens: Tokens, steer: bool, borrowed: int = 0) -> View:
        """Record new tokens on a track, and work out what they attend to."""
        positions, facts = tokens.positions, torch.stack([tokens.real, tokens.visual, tokens.gains], dim=-1)
        if track := self.request.tracks.get(name):
            slots = track.slots.append(positions[:, None, :, None], facts[:, None], self.generated, self.request.room)
            positions, facts = slots[0][:, 0, :, 0], slots[1][:, 0]
        real, length, total, mask = facts[..., 0] > 0, tokens.length - borrowed, positions.shape[1], None
        if not self.generated:
            padded = not real.all()
            if track:
                track.padded = padded
            windowed = self.window and positions.max() >= self.window
            if padded or length < total or windowed or self.attentions is not None:
                mask = visible(torch.arange(total - length, total, device=real.device), positions, self.window)
        elif self.window:
            mask = (real & (tokens.positions - positions < self.window))[:, None, None]
        elif track and (track.padded or track.slots.is_compileable):
            mask = real[:, None, None]
        steered = last_true(tokens.real) if steer else None
        return View(length, borrowed, track.tapes if track else None, mask, facts[..., 2], steered)

    def run_layers(self, name: str, layers: range, tokens: Tokens, contrast: Tokens | None, steer: bool) -> Tensor:
        """Run tokens through some layers, beside their contrast sequence."""
        views, packed = [self.open_view(name, tokens, steer)], tokens
        if contrast is not None:
            borrowed = 0
            if not self.generated:  # Up to the first image both sequences are the same, and are computed once.
                same = ((contrast.positions == tokens.positions) & ~tokens.visual).all(dim=0)
                if not self.request.tracks["contrast"].slots.buffers:
                    borrowed = max(0, int(same.cumprod(dim=0).sum()) - 1)
                rest = contrast.take(ALL, slice(borrowed, None)).compact()
                contrast = contrast.take(ALL, slice(borrowed)).join(rest)
            views.append(self.open_view("contrast", contrast, False, borrowed))
            packed = tokens.join(contrast.take(ALL, slice(borrowed, None)))
        visual = None if self.generated else packed.visual
        step = Step(self.request.method, views, visual, self.generated, self.request.room, self.attentions)
        hidden = packed.embeds
        rotary = self.decoder.rotary_emb(hidden, packed.positions.clamp(min=0))
        for index in layers:
            if index in self.kept:
                self.states[index] = hidden[:, : tokens.length]
            hidden = self.decoder.layers[index](hidden, position_embeddings=rotary, step=step)
        hidden = hidden.to(packed.embeds.device)
        self.contrast_state = None if contrast is None else hidden[:, -1:]
        return hidden[:, : tokens.length]

    def run_shared(self, shared: int, tokens: Tokens, contrast: Tokens | None, steer: bool) -> Tensor:
        """Run the layers below the cut, with the `shared` columns that all rows have in common computed once."""
        layers, rows = range(self.request.method.cut), len(tokens.embeds)
        once, rest = (slice(1), slice(shared)), (ALL, slice(shared, None))
        head = self.run_layers("main", layers, tokens.take(*once), contrast and contrast.take(*once), False)
        head_states, self.states = self.states, {}
        for tape in self.request.tracks["main"].tapes.values():
            tape.batch_repeat_interleave(rows)
        tail = self.run_layers("main", layers, tokens.take(*rest), contrast and contrast.take(*rest), steer)
        for index, state in head_states.items():
            self.states[index] = torch.cat([state.expand(rows, -1, -1), self.states[index]], dim=1)
        return torch.cat([head.expand(rows, -1, -1), tail], dim=1)

    def run(
        self, tokens: Tokens, pictures: list[list[Picture]], labelled: Tensor, shared: int
    ) -> tuple[Tensor, Tensor | None]:
        """The last layer's output, aligned with `tokens`, and which tokens reached it if some did not."""
        method, tracks = self.request.method, self.request.tracks
        steer, contrast = bool(method.steered) and (self.generated or method.steers_prompt), None
        if not self.generated:
            self.seen = {name: track.slots.get_seq_length() for name, track in tracks.items()}
        if "contrast" in tracks:
            contrast = method.contrast(tokens, [p for row in pictures for p in row]) if pictures else tokens
            contrast = contrast._replace(positions=number(contrast.real, tracks["contrast"].next_position()))
        if pictures and method.cut < method.depth.decoder:
            self.kept.add(method.cut - 1)
        if shared:
            hidden = self.run_shared(shared, tokens, contrast, steer)
        else:
            hidden = self.run_layers("main", range(method.cut), tokens, contrast, steer)
        upper, tokens = range(method.cut, method.depth.decoder), tokens._replace(embeds=hidden)
        if not upper:
            return hidden, None
        if not pictures:
            return self.run_layers("pruned", upper, tokens, None, steer), None
        pruned, columns = method.restructure(self, tokens, pictures, labelled)
        output, rows = self.run_layers("pruned", upper, pruned, None, steer), (columns >= 0).nonzero()[:, 0]
        hidden, reached = torch.zeros_like(hidden), torch.zeros_like(tokens.visual)
        hidden[rows, columns[columns >= 0]], reached[rows, columns[columns >= 0]] = output[columns >= 0], True
        return hidden, reached
