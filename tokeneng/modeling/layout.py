"""What is known of a family without torch: which checkpoints belong to it, and where its visual tokens come from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# What transformers assumes for the layers, width and MLP width that a decoder's sparse config leaves out.
DECODERS = {
    "llama": (32, 4096, 11008),
    "mistral": (32, 4096, 14336),
    "qwen2": (32, 4096, 22016),
    "qwen3": (32, 4096, 22016),
}
NO_PATCHES = "its visual tokens are learned queries, which map to no patches. Use pai, which boosts them all."
NO_GRAPHS = {"onnx": "only LLaVA, LLaVA-NeXT, SmolVLM, SmolVLM2 and Qwen2.5-VL have graphs. Use --format torch."}


class Plan(NamedTuple):
    """How one image becomes visual tokens."""

    crops: list[int]  # Its crops, as indices into `pixel_values` without its batch axis.
    patches: list[int]  # For each token, its index in those crops' features laid end to end; -1 is a newline token.
    shape: Sequence[int] = ()  # What else the family needs to know of the image.


def deal_images(plans: Sequence[Plan], rows: Sequence[Sequence[int]], image_token: int) -> list[list[Plan]]:
    """Which images fill the placeholders of each row."""
    dealt, start = [], 0
    wanted = [row.count(image_token) for row in rows]
    for count in wanted:
        stop = start
        while count > 0 and stop < len(plans):
            count, stop = count - len(plans[stop].patches), stop + 1
        if count:
            break
        dealt.append(list(plans[start:stop]))
        start = stop
    if len(dealt) < len(rows) or start < len(plans):
        raise ValueError(
            f"The prompt has {sum(wanted)} image tokens, but its images give {sum(len(p.patches) for p in plans)}. "
            "Pass one image for each placeholder, through this checkpoint's processor."
        )
    return dealt


@dataclass(frozen=True)
class Layout:
    """A family's facts. Its package is named after its `model_type`."""

    title: str
    # (config, rows of token ids, the processor's image inputs as tensors or arrays) -> one plan for each image
    plan_images: Callable[[Any, Sequence[Sequence[int]], Mapping[str, Any]], list[Plan]]
    processor_defaults: Callable[[Mapping[str, Any]], dict[str, Any]]  # From config.json, for processor_config.json.
    towers: Mapping[str, int]  # The vision model types that work, the default first, each with its default depth.
    decoders: Mapping[str, tuple[int, int, int]] = field(default_factory=DECODERS.copy)  # The default first.
    refused: Mapping[str, str] = field(default_factory=dict)  # Methods and formats that cannot work, with the reason.
    processor: str | None = None  # A processor class in its model.py, where transformers' own will not do.
    processor_swaps: Mapping[str, str] = field(default_factory=dict)  # Classes to name in place of the source's.
    graphs: str = "graphs.Graphs"  # The class in runner/ that feeds its ONNX graphs.
    oldest_transformers: int = 2  # The first minor release of transformers 5 that it is written for.
    chat_template: str | None = None  # For a family whose checkpoints have none.
    reasons: bool = False  # Its template opens a passage of reasoning, and its config misses the end of a turn.
    ran_on_real_weights: bool = False
