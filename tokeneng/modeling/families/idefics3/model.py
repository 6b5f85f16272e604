"""SmolVLM: a SigLIP tower without CLS, and a pixel shuffle that merges blocks of patches into one token."""

from collections.abc import Collection

import torch
from torch import Tensor
from transformers import Idefics3Config, Idefics3ForConditionalGeneration

from ...model import MitigatedModel
from ...tokens import Picture
from ...vision import merge_blocks, run_tower
from .layout import plan_tiles


class TiledVision(MitigatedModel):
    """The vision side of Idefics3 and its descendants."""

    plan_images = staticmethod(plan_tiles)
    image_marks = ("<fake_token_around_image><global-img>", "<fake_token_around_image>")

    @property
    def text_decoder(self) -> torch.nn.Module:
        return self.model.text_model

    def glimpses(self, picture: Picture) -> list[Picture]:
        size = picture.patches_per_crop
        *tiles, overview = (Picture(embeds, picture.patches[:size], size, {}) for embeds in picture.embeds.split(size))
        return [overview, *tiles] if tiles else [picture]

    def encode_crops(self, pixels: Tensor, salient: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
        tower = self.model.vision_model
        depth = len(tower.encoder.layers)
        side = pixels.shape[-1] // self.config.vision_config.patch_size
        hidden = tower.embeddings(pixels, pixels.new_ones((pixels.shape[0], side, side), dtype=torch.bool)).contiguous()
        states, saliency = run_tower(tower.encoder.layers, hidden, [depth], salient, has_cls=False)
        merged = merge_blocks(saliency, side, self.config.scale_factor)
        return self.model.connector(tower.post_layernorm(states[depth])), merged


class MitigatedIdefics3(TiledVision, Idefics3ForConditionalGeneration):
    base_model_type = "idefics3"
    config_class = Idefics3Config
