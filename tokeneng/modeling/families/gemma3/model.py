"""Gemma 3: a SigLIP tower, and a decoder in which an image's tokens all see each other."""

from collections.abc import Collection

from torch import Tensor
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from ...attention import MitigatedAttention, Segment, visible
from ...compat import unwrap_tower
from ...model import MitigatedModel
from ...tokens import Tokens
from ...vision import merge_blocks, run_tower
from .layout import plan_pooled


class BlockAttention(MitigatedAttention):
    def rescale(self, queries: Tensor) -> Tensor:
        return queries * (self.scaling * self.head_dim**0.5)

    def make_mask(self, segment: Segment) -> Tensor | None:
        own = segment.images[:, -segment.length :, None]
        if segment.generated or not (own >= 0).any():
            return super().make_mask(segment)
        same_image = (own >= 0) & (own == segment.images[:, None])
        if self.window:
            same_image &= segment.positions[:, -segment.length :, None] - segment.positions[:, None] < self.window
        return visible(segment.new_slots(), segment.positions, self.window) | same_image[:, None]


class MitigatedGemma3(MitigatedModel, Gemma3ForConditionalGeneration):
    base_model_type = "gemma3"
    config_class = Gemma3Config
    attention_mixins = (BlockAttention,)
    plan_images = staticmethod(plan_pooled)
    image_marks = ("\n\n<start_of_image>", "<end_of_image>\n\n")
    template_mark = "<start_of_image>"

    def encode_crops(self, pixels: Tensor, salient: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
        tower = unwrap_tower(self.model.vision_tower)
        projector = self.model.multi_modal_projector
        depth = len(tower.encoder.layers)
        states, saliency = run_tower(tower.encoder.layers, tower.embeddings(pixels), [depth], salient, has_cls=False)
        merged = merge_blocks(saliency, projector.patches_per_image, projector.kernel_size)
        return projector(tower.post_layernorm(states[depth])), merged

    def rotary(self, tokens: Tokens, layer: int) -> tuple[Tensor, Tensor]:
        kind = self.config.text_config.layer_types[layer]
        return self.text_decoder.rotary_emb(tokens.embeds, self.rotary_positions(tokens), kind)
