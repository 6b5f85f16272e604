"""DoLa (Chuang et al., arXiv 2309.03883): contrast the output with that of the early layer that differs most."""

import math

from torch import Tensor

from ...features.guidance import Guided
from ...features.watching import WatchedStep, watch_layers
from ...method import Call
from ...settings import Depth
from .settings import DolaSettings


def divergences(final: Tensor, early: Tensor) -> Tensor:
    """(KL(m || p) + KL(m || q)) / 2 for m = (p + q) / 2, as in the official code, from log-probabilities."""
    mixture = final.logaddexp(early) - math.log(2)
    return (mixture.exp() * (mixture - (final + early) / 2)).sum(dim=-1)


class Dola(Guided):
    settings_class = DolaSettings
    install = staticmethod(watch_layers)

    def __init__(self, settings: DolaSettings, depth: Depth, feature_layer: int) -> None:
        super().__init__(settings, depth, feature_layer)
        self.early_layers = set(settings.layers or range(0, (depth.decoder + 1) // 2, 2))
        self.cutoff = settings.relative_top

    def run_part(self, call: Call, rows: slice, columns: slice) -> Tensor:
        early = {}

        def keep(index: int, hidden: Tensor, _: object) -> None:
            if index in self.early_layers:
                early[index] = hidden[:, -1:]

        step = call.step(call.tokens.take(rows, columns), kind=WatchedStep, enter=keep)
        output = call.model.decode(step, call.hidden_states)
        call.references = [states.to(output) for states in early.values()]
        return output

    def score(self, logits: Tensor, references: Tensor) -> Tensor:
        final, early = logits.log_softmax(dim=-1)[:, None], references.log_softmax(dim=-1)
        farthest = divergences(final, early).argmax(dim=1)
        return (final - early.take_along_dim(farthest[:, None, None], dim=1))[:, 0]
