"""mPLUG-Owl2 (Ye et al., arXiv 2311.04257): a Llama whose norms, keys and values have other weights for images."""

import copy
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, LlamaConfig, LlamaModel, LlavaConfig, LlavaProcessor, PreTrainedModel
from transformers.image_transforms import to_pil_image
from transformers.image_utils import make_flat_list_of_images
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, apply_rotary_pos_emb

from ...attention import Step
from ...model import MitigatedModel
from .layout import plan_queries
from .vision import OwlAbstractor, OwlTower


class Multiway(torch.nn.Module):
    """A module twice: for text, and for visual tokens."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.multiway = torch.nn.ModuleList([module, copy.deepcopy(module)])

    def forward(self, states: Tensor, visual: Tensor | None) -> Tensor:
        output = self.multiway[0](states)
        if visual is not None and visual.any():
            output = output.masked_scatter(visual[..., None].to(output.device), self.multiway[1](states[visual]))
        return output


class OwlDecoderLayer(LlamaDecoderLayer):
    """It projects for its attention, because the stock module cannot tell visual tokens from text."""

    input_layernorm: nn.Module
    post_attention_layernorm: nn.Module

    def __init__(self, config: LlamaConfig, index: int) -> None:
        super().__init__(config, index)
        self.input_layernorm = Multiway(self.input_layernorm)
        self.post_attention_layernorm = Multiway(self.post_attention_layernorm)
        self.self_attn.k_proj = Multiway(self.self_attn.k_proj)
        self.self_attn.v_proj = Multiway(self.self_attn.v_proj)

    def forward(self, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], **options: Step) -> Tensor:
        attention = self.self_attn
        step = options.get("step")
        visual = None if step is None or step.segments[0].generated else step.tokens.visual
        normed = self.input_layernorm(hidden, visual)
        projected = attention.q_proj(normed), attention.k_proj(normed, visual), attention.v_proj(normed, visual)
        queries, keys, values = (part.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2) for part in projected)
        queries, keys = apply_rotary_pos_emb(queries, keys, *position_embeddings)
        hidden = hidden + attention.o_proj(attention.attend(queries, keys, values, step).flatten(2))
        return hidden + self.mlp(self.post_attention_layernorm(hidden, visual))


class MplugOwl2Config(LlavaConfig):
    """LLaVA's fields, and the sizes in `abstractor`."""


class MplugOwl2Processor(LlavaProcessor):
    """Stretches each image to a square of its longer side before CLIP's resize, as the authors do."""

    _auto_class = "AutoProcessor"

    def __call__(self, images: Any = None, text: Any = None, **kwargs: Any) -> Any:
        if images is not None:
            images = map(to_pil_image, make_flat_list_of_images(self.image_processor.fetch_images(images)))
            images = [image.convert("RGB").resize((max(image.size),) * 2) for image in images] or None
        return super().__call__(images=images, text=text, **kwargs)


class MplugOwl2(PreTrainedModel, GenerationMixin):
    base_model_prefix, input_modalities = "model", ("image", "text")
    _supports_sdpa = supports_gradient_checkpointing = True
    _no_split_modules = ["OwlDecoderLayer", "OwlTower", "OwlAbstractor"]
    _keys_to_ignore_on_load_unexpected = ["inv_freq", "[qk]_pos_embed"]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = LlamaModel._from_config(config.text_config)
        self.model.layers = torch.nn.ModuleList(
            OwlDecoderLayer(self.model.config, index) for index in range(len(self.model.layers))
        )
        self.model.vision_model = OwlTower(config.vision_config)
        self.model.visual_abstractor = OwlAbstractor(config.abstractor, config.text_config.hidden_size)
        self.lm_head = torch.nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self.post_init()


class MitigatedMplugOwl2(MitigatedModel, MplugOwl2):
    base_model_type, config_class = "mplug_owl2", MplugOwl2Config
    plan_images = staticmethod(plan_queries)

    @property
    def text_decoder(self) -> Any:
        return self.model

    def encode_crops(self, pixels: Tensor, salient: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
        return self.model.visual_abstractor(self.model.vision_model(pixels)), {}
