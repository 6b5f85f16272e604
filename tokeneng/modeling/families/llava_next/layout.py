"""LLaVA-NeXT: an overview crop, then a grid of tiles that is stitched, unpadded, and given a newline after each row."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...layout import Layout, Plan
from ..llava.layout import LAYOUT as LLAVA
from ..llava.layout import patches_per_crop, processor_defaults


def unpadded(length: int, fitted: float) -> range:
    margin = (length - int(round(fitted, 7))) // 2
    return range(margin, length - margin)


def plan_anyres(config: Any, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> list[Plan]:
    from transformers.image_processing_utils import select_best_resolution

    if inputs.get("image_sizes") is None:
        raise ValueError("LLaVA-NeXT needs `image_sizes`. Pass all of the processor's outputs.")
    tile, pixels = config.vision_config.image_size, inputs["pixel_values"]
    side, plans, first = tile // config.vision_config.patch_size, [], 0
    if patches_per_crop(config) != side * side:
        raise ValueError("Tiles cannot be stitched with this `vision_feature_select_strategy`. Use the other one.")
    for height, width in inputs["image_sizes"].tolist():
        down, across = (size // tile for size in select_best_resolution((height, width), config.image_grid_pinpoints))
        ys, xs = range(down * side), range(across * side)
        if width / height > len(xs) / len(ys):
            ys = unpadded(len(ys), height * (len(xs) / width))
        else:
            xs = unpadded(len(xs), width * (len(ys) / height))
        cells = list(range(side * side))
        for y in ys:
            cells += [((1 + y // side * across + x // side) * side + y % side) * side + x % side for x in xs] + [-1]
        plans.append(Plan(list(range(first, first + 1 + down * across)), cells))
        first += pixels.shape[1] if len(pixels.shape) == 5 else 1 + down * across
    return plans


LAYOUT = Layout(
    "LlavaNext",
    plan_anyres,
    lambda config: processor_defaults(config) | {"processor_class": "LlavaNextProcessor"},
    LLAVA.towers,
)
