"""mPLUG-Owl2: each image becomes its abstractor's queries, and one end token."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...layout import NO_PATCHES, Layout, Plan


def plan_queries(config: Any, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> list[Plan]:
    cells = list(range(config.abstractor["num_learnable_queries"] + 1))
    return [Plan([index], cells) for index in range(len(inputs["pixel_values"]))]


LAYOUT = Layout(
    "MplugOwl2",
    plan_queries,
    lambda _: {"processor_class": "MplugOwl2Processor"},
    towers={"mplug_owl_vision_model": 24, "clip_vision_model": 24},  # `save_pretrained` writes the second.
    refused={
        "paint": NO_PATCHES,
        "onnx": "the decoder's graph has no second set of weights for visual tokens. Use --format torch.",
    },
    processor="MplugOwl2Processor",
)
