"""Qwen3-VL, which adds features from within its tower to the visual tokens after its first decoder layers."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration, Qwen3VLProcessor

from ...features.stills import ImagesOnly
from ..qwen2_5_vl.vision import PLACES, QwenVision


class Qwen3VLImageOnlyProcessor(ImagesOnly, Qwen3VLProcessor):
    pass


def add_deep_features(index: int, _: nn.Module, __: object, kwargs: dict[str, Any], hidden: Tensor) -> Tensor:
    """They come with the tokens, so that they follow pruning and a second sequence, as the stock way would not."""
    width = hidden.shape[2]
    features = kwargs["step"].tokens.extras[..., PLACES + index * width :][..., :width]
    return hidden + features.to(hidden) if features.numel() else hidden


class MitigatedQwen3VL(QwenVision, Qwen3VLForConditionalGeneration):
    base_model_type = "qwen3_vl"
    config_class = Qwen3VLConfig

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        count = len(self.config.vision_config.deepstack_visual_indexes)
        for index, layer in enumerate(self.text_decoder.layers[:count]):
            layer.register_forward_hook(partial(add_deep_features, index), with_kwargs=True)
