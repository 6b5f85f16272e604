"""LLaVA-NeXT: an overview crop, then a grid of tiles that is stitched, unpadded, and given a newline after each row."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...layout import Layout, Plan
from ..llava.layout import LAYOUT as LLAVA
from ..llava.layout import patches_per_crop, processor_defaults

Grid = list[list[int]]


def unpadded(length: int, fitted: float) -> range:
    margin = (length - int(round(fitted, 7))) // 2
    return range(margin, length - margin)


def stitch(config: Any, height: int, width: int) -> tuple[int, Grid]:
    """How many tiles an image has, and the indices of their patches that show it, row by row."""
    from transformers.image_processing_utils import select_best_resolution

    tile = config.vision_config.image_size
    side = tile // config.vision_config.patch_size
    if patches_per_crop(config) != side * side:
        raise ValueError("Tiles cannot be stitched with this `vision_feature_select_strategy`. Use the other one.")
    down, across = (size // tile for size in select_best_resolution((height, width), config.image_grid_pinpoints))
    ys, xs = range(down * side), range(across * side)
    if width / height > len(xs) / len(ys):
        ys = unpadded(len(ys), height * (len(xs) / width))
    else:
        xs = unpadded(len(xs), width * (len(ys) / height))
    grid = [[((1 + y // side * across + x // side) * side + y % side) * side + x % side for x in xs] for y in ys]
    return down * across, grid


def plan_stitched(config: Any, grids: Sequence[tuple[int, Grid]], inputs: Mapping[str, Any]) -> list[Plan]:
    pixels = inputs["pixel_values"]
    plans = []
    first = 0
    for tiles, grid in grids:
        patches = [*range(patches_per_crop(config)), *(patch for row in grid for patch in (*row, -1))]
        plans.append(Plan(list(range(first, first + 1 + tiles)), patches))
        first += pixels.shape[1] if len(pixels.shape) == 5 else 1 + tiles
    return plans


def plan_anyres(config: Any, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> list[Plan]:
    if inputs.get("image_sizes") is None:
        raise ValueError("LLaVA-NeXT needs `image_sizes`. Pass all of the processor's outputs.")
    return plan_stitched(config, [stitch(config, *size) for size in inputs["image_sizes"].tolist()], inputs)


LAYOUT = Layout(
    "LlavaNext",
    plan_anyres,
    lambda config: processor_defaults(config) | {"processor_class": "LlavaNextProcessor"},
    LLAVA.towers,
)
