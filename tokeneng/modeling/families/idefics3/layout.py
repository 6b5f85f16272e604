"""SmolVLM and other Idefics3 models: an image is a run of tiles, with marker tokens between them."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from ...layout import Layout, Plan


def tiles_per_image(row: Sequence[int], image_token: int, cells: int) -> list[int]:
    """A fence token opens each tile and closes each image, so two fences between tiles start a new image."""
    starts = [index for index, token in enumerate(row) if token == image_token][::cells]
    if not starts:
        return []
    fence, counts = row[min(starts[-1] + cells, len(row) - 1)], [1]
    for previous, start in pairwise(starts):
        if row[previous + cells : start].count(fence) > 1:
            counts.append(0)
        counts[-1] += 1
    return counts


def tokens_per_tile(config: Any) -> int:
    return (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2


def plan_tiles(config: Any, rows: Sequence[Sequence[int]], inputs: Mapping[str, Any]) -> list[Plan]:
    cells = tokens_per_tile(config)
    pixels, mask = inputs["pixel_values"], inputs.get("pixel_attention_mask")
    tiles = [index for index, tile in enumerate(pixels.reshape(-1, *pixels.shape[-3:])) if tile.any()]  # Not padding.
    if mask is not None and not mask.reshape(-1, *mask.shape[-2:])[tiles].all():
        raise ValueError("Some tiles are partly masked. Use this checkpoint's processor, which makes whole tiles.")
    plans = []
    for count in (count for row in rows for count in tiles_per_image(row, config.image_token_id, cells)):
        own, tiles = tiles[:count], tiles[count:]
        plans.append(Plan(own, list(range(len(own) * cells))))
    return [*plans, Plan(tiles, list(range(len(tiles) * cells)))] if tiles else plans


def processor_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    vision = config.get("vision_config") or {}
    side = vision.get("image_size", 224) // vision.get("patch_size", 32) // config.get("scale_factor", 2)
    return {"processor_class": "Idefics3Processor", "image_seq_len": side * side}


LAYOUT = Layout(
    "Idefics3",
    plan_tiles,
    processor_defaults,
    towers={"idefics3_vision": 12, "idefics3": 12},
    ran_on_real_weights=True,
)
