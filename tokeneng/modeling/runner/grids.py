"""Qwen2.5-VL's graphs: an image is one grid of any size, and positions have three axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..families.qwen2_5_vl.layout import grid_places
from ..features.stills import ImagesOnly
from ..layout import Plan
from .graphs import Arrays, Graphs, run_graph


def sort_into_windows(height: int, width: int, block: int, side: int) -> Arrays:
    """Where each patch lies, for the processor's order: block by block, and within a block row by row."""
    places = np.indices((height, width)).reshape(2, height // block, block, width // block, block)
    rows, columns = places.transpose(0, 1, 3, 2, 4).reshape(2, -1)
    window = rows // side * -(-width // side) + columns // side
    slots = (window * side + rows % side) * side + columns % side
    windows = np.full((window.max() + 1) * side**2, -1)
    windows[slots] = np.arange(len(slots))
    arrays = {
        "patch_places": np.stack([rows, columns], axis=1),
        "windows": windows.reshape(-1, side**2),
        "slots": slots,
    }
    return {name: array.astype(np.int64) for name, array in arrays.items()}


class GridGraphs(Graphs):
    def processor_class(self) -> Any:
        from transformers import Qwen2_5_VLProcessor

        return type("Qwen2_5_VLImageOnlyProcessor", (ImagesOnly, Qwen2_5_VLProcessor), {})

    def encode_image(self, pixels: Any, plan: Plan) -> Arrays:
        tower = self.config.vision_config
        _, height, width = plan.shape
        feeds = sort_into_windows(height, width, tower.spatial_merge_size, tower.window_size // tower.patch_size)
        return run_graph(self.graphs["vision_encoder"], feeds | {"pixel_values": pixels[plan.crops]})

    def position_ids(self, ids: Any, pictures: Sequence[Arrays], starts: Any) -> Any:
        block = self.config.vision_config.spatial_merge_size
        places = np.zeros((*ids.shape, 4), np.int64)
        if pictures:
            grids = [grid_places(one["shape"][1] // block, one["shape"][2] // block) for one in pictures]
            places[ids == self.config.image_token_id] = np.concatenate(grids)
        positions = super().position_ids(ids, pictures, starts) + places[..., 0].cumsum(axis=1)
        return positions[..., None] + places[..., 1:]
