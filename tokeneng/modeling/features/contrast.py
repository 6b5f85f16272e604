"""A second sequence beside the prompt, whose logits guidance contrasts with."""

import torch
from torch import Tensor

from ..attention import Segment
from ..method import Call
from ..tokens import ALL, Tokens
from .guidance import Guided


def compact(tokens: Tokens) -> Tokens:
    """The same rows, as short as they can be, with their padding on the left."""
    longest = max(1, int(tokens.real.sum(dim=1).max()))
    order = tokens.real.byte().argsort(dim=1, stable=True)[:, -longest:]
    return tokens.take(torch.arange(len(order), device=order.device)[:, None], order)


class Contrastive(Guided):
    def contrast(self, call: Call) -> Tokens:
        """The call's prompt as the second sequence has it, with deleted tokens marked as padding."""
        raise NotImplementedError

    def cached_layers(self) -> dict[str, range]:
        names = ("main", "contrast") if self.is_guided else ("main",)
        return dict.fromkeys(names, range(self.depth.decoder))

    def run_part(self, call: Call, rows: slice, columns: slice) -> Tensor:
        if not (sequence := call.request.sequences.get("contrast")):
            return super().run_part(call, rows, columns)
        tokens = call.tokens.take(rows, columns)
        contrast = (call.tokens if call.generated else self.contrast(call)).take(rows, columns)
        contrast = call.model.number(contrast, sequence.next_position())
        borrowed = 0
        if not call.generated:
            if not sequence.slots.buffers:  # Up to the first image both sequences are the same, and are computed once.
                same = ((contrast.positions == tokens.positions) & ~tokens.visual).all(dim=0)
                borrowed = max(0, int(same.cumprod(dim=0).sum()) - 1)
            contrast = contrast.take(ALL, slice(borrowed)).join(compact(contrast.take(ALL, slice(borrowed, None))))

        step = call.step(tokens, predicts=columns.stop is None)
        step.tokens = tokens.join(contrast.take(ALL, slice(borrowed, None)))
        segment = Segment.open(call.request, "contrast", contrast, call.generated)
        segment.columns = slice(tokens.length, None)
        if borrowed:
            segment.borrowed = borrowed
            segment.columns = torch.cat([torch.arange(borrowed), torch.arange(tokens.length, step.tokens.length)])
        step.segments.append(segment)

        hidden = call.model.decode(step, call.hidden_states)
        call.references = [hidden[:, -1:]]
        if call.hidden_states:
            call.hidden_states = [states[:, : tokens.length] for states in call.hidden_states]
        return hidden[:, : tokens.length]
