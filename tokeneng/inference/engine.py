"""Greedy answers in batches, for `caption`, `check`, `eval` and `tune`."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from ..modeling.chat import check_context, encode_chat
from ..modeling.check.review import Review
from ..modeling.questions import answer_rows, pad_rows, question_rows, rows_interfere
from ..plumbing.processes import Processes
from .answering import check_batch_size
from .loading import load, pick_device, pick_dtype
from .packing import pack_weights
from .shrinking import Shrinking


@dataclass
class Reading:
    """An image as one base model sees it, with the first prompt that was asked about it."""

    pictures: list[Any]
    prompt: str
    ids: list[int]


def picture_bytes(picture: Any) -> int:
    tensors = [*vars(picture).values(), *picture.saliency.values()]
    distorted = getattr(picture, "distorted", None)
    return sum(one.nbytes for one in tensors if torch.is_tensor(one)) + (
        picture_bytes(distorted[1]) if distorted else 0
    )


class Request(NamedTuple):
    reading: Reading
    prompt: str
    dictated: list[int] | None = None  # The tokens that the answer must be.


@dataclass
class Dictation:
    """A logits processor that makes each row write its script. The self-check still sees the model's own logits."""

    scripts: list[list[int]]
    start: int

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        step = input_ids.shape[1] - self.start
        tokens = input_ids.new_tensor([script[min(step, len(script) - 1)] for script in self.scripts])
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, None], 0)


class Engine:
    """Holds one model at a time."""

    def __init__(self, batch_size: int, longest_edge: int | None, device: str | None, dtype: str | None) -> None:
        self.batch_size = check_batch_size(batch_size)
        self.longest_edge = longest_edge
        self.dtype = dtype
        self.processes = Processes(device)
        self.loaded: tuple[Path | None, Any, Any] = (None, None, None)

    def dtype_name(self, folder: Path) -> str:
        return str(pick_dtype(self.dtype, pick_device(self.processes.device), folder)).removeprefix("torch.")

    def load(self, folder: Path) -> tuple[Any, Any]:
        if self.loaded[0] != folder:
            self.loaded = (None, None, None)
            gc.collect()
            model, processor = load(
                folder, device=self.processes.device, dtype=self.dtype, longest_edge=self.longest_edge
            )
            pack_weights(model)
            self.loaded = (folder, model, processor)
        return self.loaded[1:]

    def encode(self, photo: Image.Image, prompt: str, room: int = 0) -> dict[str, Any]:
        """The processor's part, which another thread can do."""
        _, model, processor = self.loaded
        inputs = encode_chat(processor, [photo], prompt)
        check_context(vars(model.config.text_config), inputs["input_ids"].shape[1] + room)
        return inputs

    @torch.no_grad()
    def see(self, inputs: dict[str, Any], prompt: str) -> Reading:
        _, model, _ = self.loaded
        return Reading(model.read_images(**inputs)[0], prompt, inputs["input_ids"][0].tolist())

    def respond(self, batch: Sequence[Request], tokens: int) -> list[Review]:
        """Rows about one reading share its prefix. A batch is dictated whole or not at all."""
        _, model, processor = self.loaded
        if len(batch) > 1 and rows_interfere(model):
            return [review for one in batch for review in self.respond([one], tokens)]
        rows = [question_rows(processor, own.ids, 1, [own.prompt, prompt])[1] for own, prompt, _ in batch]
        is_shared = all(one.reading is batch[0].reading for one in batch)
        options = pad_rows(rows, processor.tokenizer.pad_token_id or 0, after_prefix=is_shared)
        options |= {"max_new_tokens": tokens, "do_sample": False, "num_beams": 1, "logits_processor": []}
        if scripts := [one.dictated for one in batch if one.dictated]:
            options["logits_processor"].append(Dictation(scripts, options["input_ids"].shape[1]))
            options |= {"max_new_tokens": max(map(len, scripts)), "stop_on_repeat": False, "stop_strings": None}
        with Shrinking(model) as shrinking:
            options["logits_processor"].append(shrinking)
            texts, output = answer_rows(model, processor, pictures=[one.reading.pictures for one in batch], **options)
        reviews = getattr(output, "reviews", [Review(text, text) for text in texts])
        return [replace(review, text=text) for review, text in zip(reviews, texts, strict=True)]
