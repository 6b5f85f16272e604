"""InternVL: a tower with CLS, and a pixel shuffle that merges blocks of patches into one token."""

import math
from collections.abc import Collection

from torch import Tensor
from transformers import InternVLConfig, InternVLForConditionalGeneration, InternVLProcessor

from ...features.stills import ImagesOnly
from ...model import MitigatedModel
from ...vision import merge_blocks, patch_saliency, split_heads
from .layout import plan_runs


class InternVLImageOnlyProcessor(ImagesOnly, InternVLProcessor):
    pass


class MitigatedInternVL(MitigatedModel, InternVLForConditionalGeneration):
    base_model_type = "internvl"
    config_class = InternVLConfig
    plan_images = staticmethod(plan_runs)
    image_marks = ("<img>", "</img>")

    def feature_layer(self, depth: int) -> int:
        return self.config.vision_feature_layer % (depth + 1) - 1

    def encode_crops(self, pixels: Tensor, salient: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
        tower = self.model.vision_tower
        last = self.feature_layer(len(tower.encoder.layer))
        hidden = features = tower.embeddings(pixels)
        saliency = {}
        for index, layer in enumerate(tower.encoder.layer[: max([last, *salient]) + 1]):
            if index in salient:
                attention = layer.attention
                normed = layer.layernorm_before(hidden)
                query = split_heads(attention.q_norm(attention.q_proj(normed[:, :1])), attention.num_heads)
                keys = split_heads(attention.k_norm(attention.k_proj(normed)), attention.num_heads)
                saliency[index] = patch_saliency(query, keys)[:, 1:]
            hidden = layer(hidden)
            features = hidden if index == last else features
        if self.config.vision_feature_layer == -1:
            features = tower.layernorm(features)
        side = math.isqrt(features.shape[1])
        merged = self.model.pixel_shuffle(features[:, 1:].unflatten(1, (side, side)), self.config.downsample_ratio)
        blocks = merge_blocks(saliency, side, round(1 / self.config.downsample_ratio))
        return self.model.multi_modal_projector(merged.flatten(1, 2)), blocks
