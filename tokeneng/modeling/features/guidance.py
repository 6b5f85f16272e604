"""Contrastive scores in `generate`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList

from ..cache import Request
from ..method import Method


def implausible(logits: Tensor, cutoff: float) -> Tensor:
    """Which tokens have less than `cutoff` times the best one's probability."""
    return logits < logits.amax(dim=-1, keepdim=True) + (math.log(cutoff) if cutoff else -math.inf)


@dataclass(eq=False)
class Guidance:
    """Applies the method's scores, and then all the other logits processors."""

    request: Any
    others: LogitsProcessorList
    beams: bool  # Beam search hands over log-probabilities in place of logits.

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        method, references = self.request.method, self.request.references.to(logits.device)
        guided = self.request.sequences["main"].has_image().to(logits.device)[:, None]
        contrasted = method.score(logits, references.log_softmax(dim=-1) if self.beams else references)
        uncut = torch.where(guided, contrasted, logits)
        scores = self.others(input_ids, uncut.masked_fill(guided & implausible(logits, method.cutoff), -torch.inf))
        # Where a constraint such as `min_new_tokens` forbids every plausible token, the constraint wins.
        if self.others and (stuck := scores.isneginf().all(dim=-1, keepdim=True)).any():
            scores = torch.where(stuck, self.others(input_ids, uncut), scores)
        return scores


class Guided(Method):
    """A method that scores tokens against the logits of some reference states."""

    is_guided = True  # Its settings may turn that off.
    cutoff = 0.1  # Only tokens at least this likely, relative to the best, are scored.

    def score(self, logits: Tensor, references: Tensor) -> Tensor:
        """Scores from logits (batch, vocabulary) and references (batch, n, vocabulary)."""
        raise NotImplementedError

    def wrap_processors(self, request: Request, others: LogitsProcessorList, beams: bool) -> LogitsProcessorList:
        return LogitsProcessorList([Guidance(request, others, beams)]) if self.is_guided else others
