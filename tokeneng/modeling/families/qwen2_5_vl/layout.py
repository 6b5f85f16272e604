"""Qwen2.5-VL: an image is one crop of any size, whose patches are the rows of `pixel_values`."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from ...layout import Layout, Plan


def plan_grids(config: Any, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> list[Plan]:
    if inputs.get("image_grid_thw") is None:
        raise ValueError("Qwen's models need `image_grid_thw`. Pass all of the processor's outputs.")
    plans = []
    start = 0
    for frames, height, width in inputs["image_grid_thw"].tolist():
        count = frames * height * width
        tokens = count // config.vision_config.spatial_merge_size**2
        plans.append(Plan(list(range(start, start + count)), list(range(tokens)), (frames, height, width)))
        start += count
    return plans


def grid_places(height: int, width: int) -> list[tuple[int, int, int, int]]:
    """An image's tokens stand at (0, row, column) from its start, and the text goes on after the largest of those."""
    places = []
    level = -1
    for row, column in product(range(height), range(width)):
        advance = max(level, row, column) - level
        level += advance
        places.append((advance - 1, -level, row - level, column - level))
    return places


LAYOUT = Layout(
    "Qwen2_5_VL",
    plan_grids,
    lambda _: {},
    towers={"qwen2_5_vl": 32, "qwen2_5_vl_vision": 32},
    decoders={"qwen2_5_vl_text": (80, 8192, 29568)},
    graphs="grids.GridGraphs",
    processor="Qwen2_5_VLImageOnlyProcessor",
    oldest_transformers=27,
)
