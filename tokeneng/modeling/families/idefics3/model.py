"""SmolVLM: a SigLIP tower without CLS, and a pixel shuffle that merges blocks of patches into one token."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from transformers import Idefics3Config, Idefics3ForConditionalGeneration

from ...model import MitigatedModel
from ...tokens import Picture
from ...vision import run_tower
from .layout import plan_tiles


class TiledVision(MitigatedModel):
    """The vision side of Idefics3 and its descendants."""

    plan_images = staticmethod(plan_tiles)
    image_marks = ("<fake_token_around_image><global-img>", "<fake_token_around_image>")

    @property
    def text_decoder(self) -> Any:
        return self.model.text_model

    def glimpses(self, picture: Picture) -> list[Picture]:
        size = picture.cells_per_crop
        *tiles, overview = (Picture(embeds, picture.cells[:size], size, {}) for embeds in picture.embeds.split(size))
        return [overview, *tiles] if tiles else [picture]

    def encode_crops(self, pixels: Tensor, salient: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
        tower, depth, block = self.model.vision_model, self.feature_layer + 1, self.config.scale_factor
        side = pixels.shape[-1] // self.config.vision_config.patch_size
        hidden = tower.embeddings(pixels, pixels.new_ones((pixels.shape[0], side, side), dtype=torch.bool)).contiguous()
        states, saliency = run_tower(tower.encoder.layers, hidden, [depth], salient, has_cls=False)
        blocks = (-1, side // block, block, side // block, block)
        merged = {layer: values.reshape(blocks).mean(dim=(2, 4)).flatten(1) for layer, values in saliency.items()}
        return self.model.connector(tower.post_layernorm(states[depth])), merged


class MitigatedIdefics3(TiledVision, Idefics3ForConditionalGeneration):
    base_model_type = "idefics3"
    config_class = Idefics3Config
