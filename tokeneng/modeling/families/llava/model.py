"""LLaVA: a CLIP or SigLIP tower, and a projector on one or more of its hidden states."""

from collections.abc import Collection

import torch
from torch import Tensor
from transformers import LlavaConfig, LlavaForConditionalGeneration

from ...compat import unwrap_tower
from ...model import MitigatedModel
from ...vision import run_tower
from .layout import plan_whole_images


class LlavaVision(MitigatedModel):
    """The vision side of LLaVA and its descendants."""

    @property
    def feature_states(self) -> list[int]:
        chosen, count = self.config.vision_feature_layer, self.config.vision_config.num_hidden_layers + 1
        return [index % count for index in ([chosen] if isinstance(chosen, int) else chosen)]

    def feature_layer(self, depth: int) -> int:
        return max(*self.feature_states, 1) - 1

    def encode_crops(self, pixels: Tensor, salient: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
        tower, has_cls = (
            unwrap_tower(self.model.vision_tower),
            self.config.vision_config.model_type == "clip_vision_model",
        )
        hidden = tower.pre_layrnorm(tower.embeddings(pixels)) if has_cls else tower.embeddings(pixels)
        states, saliency = run_tower(tower.encoder.layers, hidden, self.feature_states, salient, has_cls)
        features = torch.cat([states[index] for index in self.feature_states], dim=-1)
        first = int(self.config.vision_feature_select_strategy == "default")
        return self.model.multi_modal_projector(features[:, first:]), saliency


class MitigatedLlava(LlavaVision, LlavaForConditionalGeneration):
    base_model_type, config_class = "llava", LlavaConfig
    plan_images = staticmethod(plan_whole_images)
