"""SmolVLM2: SmolVLM's vision side on transformers' SmolVLM classes."""

from transformers import SmolVLMConfig, SmolVLMForConditionalGeneration

from ..idefics3.model import TiledVision


class MitigatedSmolVLM(TiledVision, SmolVLMForConditionalGeneration):
    base_model_type = "smolvlm"
    config_class = SmolVLMConfig
