"""What Qwen's models share: a tower that merges blocks of patches, and rotary positions on three axes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision

from ...layout import Plan
from ...model import MitigatedModel
from ...tokens import Picture, Tokens
from ...vision import patch_saliency
from .layout import grid_places, plan_grids

PLACES = 4  # A token's first extras: how far it moves the text's position, less 1, and its offset on each axis.


@dataclass
class Saliency:
    """Handed through the stock tower, and filled by its hooks."""

    layers: dict[int, Tensor]


def record_saliency(index: int, attention: Any, args: tuple[Tensor], kwargs: dict[str, Any]) -> None:
    if (record := kwargs.get("saliency")) is None or index not in record.layers:
        return
    queries, keys, _ = attention.qkv(args[0]).unflatten(-1, (3, attention.num_heads, -1)).unbind(1)
    rotated = apply_rotary_pos_emb_vision(queries, keys, *kwargs["position_embeddings"])
    sizes = kwargs["cu_seqlens"].diff().tolist()  # Attention stays within each window.
    windows = zip(*(part.transpose(0, 1)[None].split(sizes, dim=2) for part in rotated), strict=True)
    paid = [sum(patch_saliency(block, k) * block.shape[2] for block in q.split(1024, dim=2)) for q, k in windows]
    record.layers[index] = torch.cat(paid, dim=1) / len(queries)  # type: ignore[arg-type]


class QwenVision(MitigatedModel):
    plan_images = staticmethod(plan_grids)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for index, block in enumerate(self.model.visual.blocks):
            block.attn.register_forward_pre_hook(partial(record_saliency, index), with_kwargs=True)

    def token_order(self, grid: Tensor) -> Tensor | slice:
        """Where each token stands in the tower's own order."""
        return slice(None)

    def encode_image(self, pixels: Tensor, plan: Plan, salient: Collection[int]) -> Picture:
        pixels = self.to_tower(pixels)
        grid = torch.tensor([plan.shape], device=pixels.device)
        record = Saliency(dict.fromkeys(salient, torch.empty(0)))
        output = self.model.visual(pixels, grid_thw=grid, saliency=record, return_dict=True)
        block = self.config.vision_config.spatial_merge_size
        order = self.token_order(grid)
        saliency = {
            layer: values.view(1, -1, block**2).mean(dim=2)[:, order] for layer, values in record.layers.items()
        }
        places = torch.tensor(grid_places(plan.shape[1] // block, plan.shape[2] // block))
        places = places.to(output.pooler_output.device, torch.float32)
        extras = torch.cat([places, *(part.to(places) for part in output.get("deepstack_features", ()))], dim=1)
        return Picture(output.pooler_output, torch.tensor(plan.patches), len(plan.patches), saliency, extras)

    def encode_images(self, pixels: list[Tensor], plans: list[Plan], salient: Collection[int]) -> list[Picture]:
        return [self.encode_image(own, plan, salient) for own, plan in zip(pixels, plans, strict=True)]

    def places(self, tokens: Tokens) -> Tensor:
        places = tokens.extras[..., :PLACES].long()
        return pad(places, (0, PLACES - places.shape[2]))

    def number(self, tokens: Tokens, start: Tensor | int, given: Tensor | None = None) -> Tokens:
        """A caller's positions count only where they start again, which is then refused."""
        if given is not None:
            packed = super().number(tokens, start, given if given.dim() == 2 else given[0])
            if packed.goes_back():
                return packed
        advances = tokens.real * (1 + self.places(tokens)[..., 0])
        return super().number(tokens, start, advances.cumsum(dim=1) - 1 + start)

    def rotary_positions(self, tokens: Tokens) -> Tensor:
        return (tokens.positions + self.places(tokens)[..., 1:].permute(2, 0, 1)).clamp(min=0)
