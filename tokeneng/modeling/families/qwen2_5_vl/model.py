"""Qwen2.5-VL, whose tower sorts its patches into windows."""

from torch import Tensor
from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration, Qwen2_5_VLProcessor
from transformers.vision_utils import get_vision_window_index

from ...features.stills import ImagesOnly
from .vision import QwenVision


class Qwen2_5_VLImageOnlyProcessor(ImagesOnly, Qwen2_5_VLProcessor):
    pass


class MitigatedQwen2_5_VL(QwenVision, Qwen2_5_VLForConditionalGeneration):
    base_model_type = "qwen2_5_vl"
    config_class = Qwen2_5_VLConfig

    def token_order(self, grid: Tensor) -> Tensor:
        tower = self.model.visual
        return get_vision_window_index(grid, tower.spatial_merge_size, tower.window_size, tower.patch_size)[0].argsort()
