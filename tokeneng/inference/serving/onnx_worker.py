"""Requests through an export's ONNX graphs, which take one at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...cards.catalog import checks
from ...modeling.runner.sampling import log_softmax
from ..answering import open_runner
from .completion import Completion


def rate(logits: Any, token: int, count: int) -> list[tuple[int, float]]:
    logprobs = log_softmax(logits)
    likeliest = sorted(np.argpartition(-logprobs, count)[:count].tolist(), key=lambda one: -logprobs[one])
    return [(one, float(logprobs[one])) for one in (token, *likeliest)]


class OnnxWorker:
    batch_size = 1

    def __init__(self, folder: Path, longest_edge: int | None, device: str | None) -> None:
        self.runner = open_runner(folder, device, longest_edge=longest_edge)
        if not hasattr(self.runner, "write"):
            raise ValueError(f"The runner in {folder} cannot serve. Renew it with `tokeneng export --model FOLDER`.")
        self.checks = checks(self.runner.facts["mitigation"]["method"])
        self.spelling = self.runner.spelling

    def run(self, batch: Sequence[Completion]) -> None:
        for one in batch:
            with one.failing_alone():
                self.answer(one)

    def answer(self, one: Completion) -> None:
        runner = self.runner
        asked = one.asked
        inputs = one.encode(runner.processor, runner.facts["model"]["text_config"], "np")
        seed = None if asked.seed is None else asked.seed % 2**64
        for draft in runner.write(inputs, one.limit, asked.temperature, asked.top_p, seed, check=asked.check):
            token = draft.tokens[-1]
            rated = rate(draft.logits, token, asked.top_logprobs) if asked.logprobs else ()
            one.add(token, token in runner.end_tokens, rated)
            if one.is_over:
                return
            if one.reason or draft.reason:
                break
            if asked.stream:
                one.send(runner.settled_text(draft))
        draft.reason = draft.reason or "end"
        one.finish(runner.review(draft) if self.checks else None)
