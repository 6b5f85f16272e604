"""LLaVA-NeXT: LLaVA's vision side on several crops, and a learned newline token."""

import torch
from torch import Tensor
from transformers import LlavaNextConfig, LlavaNextForConditionalGeneration, PreTrainedModel

from ...layout import Plan
from ..llava.model import LlavaVision
from .layout import plan_anyres


def newline_of(model: PreTrainedModel, features: Tensor) -> Tensor:
    if model.image_newline.is_meta and not features.is_meta:
        raise ValueError("`model.image_newline` is offloaded. Give it a device of its own in `device_map`.")
    return model.image_newline


class MitigatedLlavaNext(LlavaVision, LlavaNextForConditionalGeneration):
    base_model_type, config_class = "llava_next", LlavaNextConfig
    plan_images = staticmethod(plan_anyres)

    def arrange(self, features: Tensor, patches: Tensor, plan: Plan | None = None) -> Tensor:
        return torch.cat([features.flatten(0, 1), newline_of(self.model, features)[None].to(features)])[patches]
