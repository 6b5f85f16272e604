"""Requests with their own limits and sampling, as the rows of one `generate` call."""

import hashlib
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from ...cards.catalog import checks
from ...modeling.features.spelling import Spelling
from ...modeling.questions import answer_rows, pad_rows, rows_interfere
from ..answering import end_tokens
from ..engine import Engine, picture_bytes
from ..shrinking import Shrinking
from .completion import Completion

REMEMBERED_BYTES = 500_000_000  # Of the vision tower's work, for further questions about the same images.


class Rows:
    """The call's logits processor, stopping criterion and streamer."""

    def __init__(self, batch: Sequence[Completion], shrinking: Shrinking, is_checked: bool) -> None:
        self.batch = batch
        self.shrinking = shrinking
        self.is_checked = is_checked  # Then no text is final before the check has seen it.
        self.ends = end_tokens(shrinking.model)
        seeds = [secrets.randbits(63) if one.asked.seed is None else one.asked.seed for one in batch]
        self.generators = [torch.Generator(shrinking.model.device).manual_seed(seed) for seed in seeds]
        self.streamed: list[list[int]] = []

    def keep_logits(self, _: object, __: object, output: Any) -> None:
        self.newest = output.logits[:, -1]

    def sample(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Leaves each sampled row only the token that it drew."""
        self.logits = self.newest  # The self-check may run the model before `record` does.
        scores = scores.clone()
        for row, one in enumerate(self.batch):
            if one.asked.temperature and not one.reason and scores[row].isfinite().any():
                scaled = (scores[row, None] - scores[row].max()) / max(one.asked.temperature, 1e-6)
                shares = TopPLogitsWarper(one.asked.top_p)(input_ids, scaled).softmax(dim=-1)
                token = torch.multinomial(shares, 1, generator=self.generators[row])[0]
                scores[row] = torch.full_like(scores[row], -torch.inf).scatter(0, token, 0)
        return scores

    def rate(self, row: int, token: int) -> list[tuple[int, float]]:
        logprobs = self.logits[row].float().log_softmax(dim=-1)
        tokens = [token, *logprobs.topk(self.batch[row].asked.top_logprobs).indices.tolist()]
        return list(zip(tokens, logprobs[tokens].tolist(), strict=True))

    def record(self, input_ids: Tensor, *_: object, **__: object) -> Tensor:
        tokens = input_ids[:, -1].tolist()
        ended = self.shrinking.ended(input_ids[:, -1]).tolist()
        for row, one in enumerate(self.batch):
            if one.is_over or one.reason:
                continue
            if ended[row]:  # By the loop guard, or by the checkpoint's own stop strings.
                one.reason = "stop"
            else:
                one.add(
                    tokens[row], tokens[row] in self.ends, self.rate(row, tokens[row]) if one.asked.logprobs else ()
                )
            if one.reason and not self.is_checked:
                one.finish()
            elif not self.is_checked:
                one.show(one.tokens)
        return torch.tensor([one.is_over or bool(one.reason) for one in self.batch], device=input_ids.device)

    def put(self, tokens: Tensor) -> None:
        if not self.streamed:  # The prompts.
            self.streamed = [[] for _ in self.batch]
            return
        for one, own, token in zip(self.batch, self.streamed, tokens.tolist(), strict=True):
            if token != self.shrinking.padding:
                own.append(token)
                one.show(own)

    def end(self) -> None:
        pass


class TorchWorker:
    def __init__(self, engine: Engine, folder: Path) -> None:
        self.model, self.processor = engine.load(folder)
        self.batch_size = 1 if rows_interfere(self.model) else engine.batch_size
        self.checks = checks(self.model.config.mitigation["method"])
        self.spelling = Spelling(self.processor.tokenizer)
        self.seen: dict[tuple[bytes, ...], list[Any]] = {}  # The most recently used come last.

    @torch.no_grad()
    def read(self, one: Completion) -> tuple[list[int], list[Any]]:
        """A request's tokens and pictures."""
        key = tuple(hashlib.sha256(content).digest() for content in one.images)
        inputs = one.encode(self.processor, vars(self.model.config.text_config), "pt")
        pictures = self.seen.pop(key, None) or self.model.read_images(**inputs)[0]
        if not getattr(self.model, "reads_instruction", False):
            self.seen[key] = pictures
        while sum(picture_bytes(picture) for own in self.seen.values() for picture in own) > REMEMBERED_BYTES:
            del self.seen[next(iter(self.seen))]
        return inputs["input_ids"][0].tolist(), pictures

    def run(self, batch: Sequence[Completion]) -> None:
        read = {}
        for one in batch:
            if not one.is_over:
                with one.failing_alone():
                    read[one] = self.read(one)
        if batch := [one for one in read if not one.is_over]:
            prompts, pictures = zip(*(read[one] for one in batch), strict=True)
            self.generate(batch, prompts, list(pictures))

    def generate(self, batch: Sequence[Completion], prompts: Sequence[list[int]], pictures: list[list[Any]]) -> None:
        is_shared = all(own is pictures[0] for own in pictures)
        options = pad_rows(prompts, self.processor.tokenizer.pad_token_id or 0, after_prefix=is_shared)
        options |= {"max_new_tokens": max(one.limit for one in batch), "do_sample": False, "num_beams": 1}
        check = batch[0].asked.check
        if self.checks:
            options["check"] = check
        with Shrinking(self.model) as shrinking:
            rows = Rows(batch, shrinking, is_checked=self.checks and check is not False)
            options |= {"logits_processor": [rows.sample, shrinking], "stopping_criteria": [rows.record]}
            if rows.is_checked and any(one.asked.stream for one in batch):
                options["streamer"] = rows
            with self.model.register_forward_hook(rows.keep_logits):
                _, output = answer_rows(self.model, self.processor, pictures=pictures, **options)
        for one, review in zip(batch, getattr(output, "reviews", [None] * len(batch)), strict=True):
            if not one.is_over:
                one.finish(review)
