"""InstructBLIP, whose visual tokens depend on the instruction."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import (
    BatchFeature,
    InstructBlipConfig,
    InstructBlipForConditionalGeneration,
    InstructBlipProcessor,
    PreTrainedModel,
)
from transformers.image_utils import make_flat_list_of_images

from ...layout import Plan
from ...model import MitigatedModel
from ...tokens import Picture
from .layout import plan_queries


class InstructBlipChatProcessor(InstructBlipProcessor):
    """The stock processor puts the image first by itself, so what a chat template wrote for it is taken out."""

    _auto_class = "AutoProcessor"

    def __init__(
        self,
        image_processor: Any,
        tokenizer: Any,
        qformer_tokenizer: Any,
        num_query_tokens: int | None = None,
        chat_template: str | None = None,
    ) -> None:
        super().__init__(image_processor, tokenizer, qformer_tokenizer, num_query_tokens)
        self.chat_template = chat_template

    def __call__(self, images: Any = None, text: Any = None, **options: Any) -> BatchFeature:
        mark = f"{self.image_token}{self.tokenizer.bos_token}"
        texts = [one.replace(mark, "", 1) for one in ([text] if isinstance(text, str) else text or [])]
        images = make_flat_list_of_images(images) if images is not None else None
        if images is not None and texts and len(images) != len(texts):
            raise ValueError("InstructBLIP reads one image in each prompt. Pass exactly one for each.")
        return super().__call__(images, texts or None, **options)


class MitigatedInstructBlip(MitigatedModel, InstructBlipForConditionalGeneration):
    base_model_type = "instructblip"
    config_class = InstructBlipConfig
    main_input_name = "input_ids"
    plan_images = staticmethod(plan_queries)
    reads_instruction = True

    @property
    def text_decoder(self) -> PreTrainedModel:
        return self.language_model.model

    def encode_images(self, pixels: list[Tensor], plans: list[Plan], salient: Collection[int]) -> list[Picture]:
        pictures = []
        for own, plan in zip(map(self.to_tower, pixels), plans, strict=True):
            instruction = torch.tensor([plan.shape], device=own.device)
            embeds = self.get_image_features(own, instruction, return_dict=True).pooler_output[0]
            pictures.append(Picture(embeds, torch.tensor(plan.patches), len(plan.patches), {}))
        return pictures
