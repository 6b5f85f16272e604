"""Attention that a method changes for the query that gives the next token."""

from torch import Tensor

from ..attention import MitigatedAttention, Segment, Step, fused_attention
from ..settings import Settings
from ..tokens import last_true


class SteeredAttention(MitigatedAttention):
    @staticmethod
    def steer(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, gains: Tensor, _: Settings) -> Tensor:
        """The method's attention for one query (batch, heads, 1, width) in each row. `gains` is (batch, keys)."""
        raise NotImplementedError

    def attend_segment(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, segment: Segment, step: Step
    ) -> Tensor:
        settings = step.method.settings
        applies = segment.generated or (step.predicts and getattr(settings, "boost_first_token", True))
        if not (applies and self.layer_idx in step.method.steered and segment is step.segments[0]):
            return fused_attention(queries, keys, values, mask)
        gains = segment.gains.to(queries.device)
        if segment.generated:
            return self.steer(queries, keys, values, mask, gains, settings)
        index = last_true(segment.positions[:, -segment.length :] >= 0).to(queries.device)[:, None, None, None]
        last_mask = None if mask is None else mask.take_along_dim(index, dim=2)
        last = self.steer(queries.take_along_dim(index, dim=2), keys, values, last_mask, gains, settings)
        return fused_attention(queries, keys, values, mask).scatter(2, index.expand_as(last), last)
