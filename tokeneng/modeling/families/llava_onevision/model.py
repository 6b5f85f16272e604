"""LLaVA-OneVision: LLaVA's vision side, and the stock way of laying out an image's crops."""

from torch import Tensor
from transformers import LlavaOnevisionConfig, LlavaOnevisionForConditionalGeneration, LlavaOnevisionProcessor

from ...features.stills import ImagesOnly
from ...layout import Plan
from ..llava.model import LlavaVision
from ..llava_next.model import newline_of
from .layout import plan_onevision


class LlavaOnevisionImageOnlyProcessor(ImagesOnly, LlavaOnevisionProcessor):
    pass


class MitigatedLlavaOnevision(LlavaVision, LlavaOnevisionForConditionalGeneration):
    base_model_type = "llava_onevision"
    config_class = LlavaOnevisionConfig
    plan_images = staticmethod(plan_onevision)

    def arrange(self, features: Tensor, patches: Tensor, plan: Plan | None = None) -> Tensor:
        assert plan
        newline = newline_of(self.model, features)
        packed, _ = self.model.pack_image_features([features], [plan.shape], newline, self.config.vision_aspect_ratio)
        return packed[0]
