"""LLaVA-OneVision: LLaVA-NeXT's tiles for a lone image, shrunk if there are many, and one crop for each of several."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from ...layout import DECODERS, NO_GRAPHS, Layout, Plan
from ..llava.layout import patches_per_crop
from ..llava_next.layout import plan_stitched, stitch


def middles(length: int, ratio: float) -> list[int]:
    """Of the patches that shrinking blends into each token, the nearest."""
    count = int(length // ratio)
    return [int((index + 0.5) * length / count) for index in range(count)]


def plan_onevision(config: Any, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> list[Plan]:
    if inputs.get("image_sizes") is None:
        raise ValueError("LLaVA-OneVision needs `image_sizes`. Pass all of the processor's outputs.")
    sizes = inputs["image_sizes"].tolist()
    counts = [1] * len(sizes) if inputs.get("batch_num_images") is None else map(int, inputs["batch_num_images"])
    most = int(config.vision_aspect_ratio.removeprefix("anyres_max_")) * patches_per_crop(config)
    grids = []
    for size, is_alone in zip(sizes, [count == 1 for count in counts for _ in range(count)], strict=True):
        tiles, grid = stitch(config, *size) if is_alone else (0, [[]])
        if (ratio := math.sqrt(len(grid) * len(grid[0]) / most)) > 1.1:
            grid = [[grid[y][x] for x in middles(len(grid[0]), ratio)] for y in middles(len(grid), ratio)]
        grids.append((tiles, grid))
    return [plan._replace(shape=size) for plan, size in zip(plan_stitched(config, grids, inputs), sizes, strict=True)]


def processor_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    vision = config.get("vision_config") or {}
    return {
        "num_image_tokens": (vision.get("image_size", 384) // vision.get("patch_size", 14)) ** 2,
        "vision_feature_select_strategy": config.get("vision_feature_select_strategy", "full"),
        "vision_aspect_ratio": config.get("vision_aspect_ratio", "anyres_max_9"),
    }


LAYOUT = Layout(
    "LlavaOnevision",
    plan_onevision,
    processor_defaults,
    towers={"siglip_vision_model": 26},
    decoders={"qwen2": DECODERS["qwen2"]},
    refused=NO_GRAPHS,
    processor="LlavaOnevisionImageOnlyProcessor",
    oldest_transformers=27,
)
