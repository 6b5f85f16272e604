"""Gemma 3: each crop is pooled into a fixed number of tokens, and stands in the prompt as an image of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...layout import NO_GRAPHS, Layout, Plan


def plan_pooled(config: Any, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> list[Plan]:
    return [Plan([index], list(range(config.mm_tokens_per_image))) for index in range(len(inputs["pixel_values"]))]


LAYOUT = Layout(
    "Gemma3",
    plan_pooled,
    lambda config: {"processor_class": "Gemma3Processor", "image_seq_length": config.get("mm_tokens_per_image", 256)},
    towers={"siglip_vision_model": 12},
    decoders={"gemma3_text": (26, 2304, 9216)},
    refused=NO_GRAPHS,
    oldest_transformers=27,
)
