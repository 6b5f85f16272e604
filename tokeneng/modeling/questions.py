"""A batch of questions about the same images."""

import os
from collections.abc import Sequence
from typing import Any

import torch

from .chat import chat_text, check_context, encode_chat, text_options


def question_rows(processor: Any, first: list[int], images: int, prompts: Sequence[str]) -> list[list[int]]:
    """Each prompt's token ids, given the first one's, without processing the images again."""
    texts = [chat_text(processor, images, prompt) for prompt in prompts]
    rows = processor.tokenizer(texts, **text_options(processor, texts[0]))["input_ids"]
    common = len(os.path.commonprefix(rows))
    placeholder = processor.tokenizer.convert_tokens_to_ids(str(processor.image_token))
    if placeholder in rows[0][common:]:
        raise ValueError("This chat template puts images after the text, so prompts cannot share them. Ask one by one.")
    return [first[: len(first) - len(rows[0]) + common] + row[common:] for row in rows]


def pad_rows(rows: Sequence[list[int]], pad_token: int, after_prefix: bool) -> dict[str, Any]:
    """Pad on the left, or after the rows' common start, so that the start lines up and is computed once."""
    common = min(len(os.path.commonprefix(rows)), min(map(len, rows)) - 1) if after_prefix else 0
    gaps = [max(map(len, rows)) - len(row) for row in rows]
    ids = [row[:common] + [pad_token] * gap + row[common:] for row, gap in zip(rows, gaps, strict=True)]
    mask = [[1] * common + [0] * gap + [1] * (len(row) - common) for row, gap in zip(rows, gaps, strict=True)]
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}


def encode_questions(processor: Any, images: Any, prompts: Sequence[str]) -> dict[str, Any]:
    """Token ids for all the prompts, and image inputs for one."""
    if isinstance(prompts, str) or not prompts:
        raise ValueError("`prompts` must be a list of one or more strings.")
    images = [] if images is None else images if isinstance(images, list | tuple) else [images]
    inputs = encode_chat(processor, images, prompts[0])
    rows = question_rows(processor, inputs["input_ids"][0].tolist(), len(images), prompts)
    return {**inputs, **pad_rows(rows, processor.tokenizer.pad_token_id or 0, after_prefix=True)}


def rows_interfere(model: Any) -> bool:
    """Whether rotary frequencies follow a batch's longest row."""
    return model.config.text_config.rope_parameters.get("rope_type") in ("dynamic", "longrope")


def answer_rows(
    model: Any, processor: Any, input_ids: Any, attention_mask: Any, **options: Any
) -> tuple[list[str], Any]:
    """The text that `generate` adds to each padded row, and its whole output."""
    check_context(vars(model.config.text_config), int(attention_mask.sum(dim=1).max()))
    options = {"tokenizer": processor.tokenizer, "num_return_sequences": 1} | options  # Stop strings need the first.
    if model.device.type != "meta":
        input_ids, attention_mask = input_ids.to(model.device), attention_mask.to(model.device)
    output = model.generate(input_ids, attention_mask=attention_mask, **options | {"return_dict_in_generate": True})
    answers = processor.batch_decode(output.sequences[:, input_ids.shape[1] :], skip_special_tokens=True)
    return [answer.strip() for answer in answers], output
