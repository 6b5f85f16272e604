"""InstructBLIP with Vicuna: a Q-Former reads the image and the instruction, and its queries open the prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...layout import DECODERS, NO_GRAPHS, NO_PATCHES, Layout, Plan

TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content if part.type == 'image' %}<image>{{ bos_token }}{% endfor %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "{% endif %}{% if not loop.last %} {% endif %}{% endfor %}"
)


def plan_queries(config: Any, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> list[Plan]:
    """Each plan's `shape` is its instruction, in the Q-Former's tokens."""
    ids = inputs.get("qformer_input_ids")
    if ids is None or len(ids) != len(inputs["pixel_values"]):
        raise ValueError("InstructBLIP needs one image and its `qformer_input_ids` in each row. Use its processor.")
    mask = inputs.get("qformer_attention_mask")
    instructions = ids if mask is None else [row[real == 1] for row, real in zip(ids, mask, strict=True)]
    queries = list(range(config.num_query_tokens))
    return [Plan([index], queries, own.tolist()) for index, own in enumerate(instructions)]


def processor_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    if config.get("image_token_index", config.get("image_token_id")) is None:
        raise ValueError("This InstructBLIP has no `image_token_index`, which transformers needs. Use a newer save.")
    return {"num_query_tokens": config.get("num_query_tokens", 32)}


LAYOUT = Layout(
    "InstructBlip",
    plan_queries,
    processor_defaults,
    towers={"instructblip_vision_model": 39},
    decoders={"llama": DECODERS["llama"]},
    refused={**NO_GRAPHS, "paint": NO_PATCHES},
    processor="InstructBlipChatProcessor",
    oldest_transformers=27,
    chat_template=TEMPLATE,
)
