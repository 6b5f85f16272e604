"""Taking finished rows out of a batch, which `generate` would run to the end on padding."""

import copy
from typing import Any

import torch
from torch import Tensor

from .answering import end_tokens

LEAVING_SHARE = 1 / 8  # Leaving copies the other rows' cache, so rows leave together.


class Shrinking:
    """Wraps one greedy `generate` call, and is its last logits processor.

    The rows that go on get a cache of their own. The first one stays whole, for the self-check to ask from.
    An accelerator has no memory to spare for that, and its steps hardly slow with their rows, so there they stay.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        padding = model.generation_config.pad_token_id
        self.padding = end_tokens(model)[0] if padding is None else padding
        self.chosen: Tensor | None = None
        self.cache: Any = None
        self.rows = torch.empty(0)  # Those that `cache` holds.
        self.request: Any = None  # The whole batch's, during a step that runs on `cache`.

    def __enter__(self) -> Shrinking:
        self.hooks = [
            self.model.register_forward_pre_hook(self.narrow, with_kwargs=True),
            self.model.register_forward_hook(self.widen),
        ]
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self.hooks:
            hook.remove()
        self.cache = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.chosen = scores.argmax(dim=-1)
        return scores

    def ended(self, tokens: Tensor) -> Tensor:
        """Whatever stopped a row, `generate` gives it padding in place of its choice."""
        return (tokens == self.padding) & (tokens != self.chosen)

    def narrow(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache: Any = kwargs.get("cache", kwargs.get("past_key_values"))
        is_step = self.chosen is not None and "request" in kwargs and self.padding is not None
        if not is_step or cache.is_compileable or not kwargs["input_ids"].is_cpu:
            return None
        tokens = kwargs["input_ids"]
        if self.cache is None:
            self.rows = torch.arange(len(tokens))
        going = (~self.ended(tokens[:, 0])[self.rows]).nonzero()[:, 0]
        if 0 < len(going) <= (1 - LEAVING_SHARE) * len(self.rows):
            self.cache = copy.deepcopy(cache) if self.cache is None else self.cache
            self.cache.batch_select_indices(going)
            self.rows = self.rows[going]
        if self.cache is None:
            return None
        self.request = kwargs["request"]
        return args, kwargs | {"input_ids": tokens[self.rows], "request": self.cache.request}

    def widen(self, _: object, __: object, output: Any) -> None:
        if self.request is not None and self.chosen is not None:
            places = torch.zeros_like(self.chosen).index_put_((self.rows,), torch.arange(len(self.rows)))
            output.logits = output.logits[places]
            self.request.references = self.cache.request.references[places]
            self.request = None
