"""From the processor's image inputs to encoded pictures."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch
from torch import Tensor

from .layout import deal_images
from .tokens import Picture


class ImageReading:
    """The part of a model that its family fills in."""

    config: Any
    dtype: torch.dtype
    device: torch.device
    current_method: Any
    plan_images: ClassVar[Any]  # The family's function, as described in `Layout`.

    @property
    def feature_layer(self) -> int:
        """The vision layer whose output feeds the projector."""
        return self.config.vision_config.num_hidden_layers - 1

    def encode_crops(self, pixels: Tensor, salient: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
        """Projected features (crops, cells, width), and patch saliency in the `salient` vision layers."""
        raise NotImplementedError

    def arrange(self, features: Tensor, cells: Tensor) -> Tensor:
        """One image's visual tokens, from its crops' features."""
        return features.flatten(0, 1)[cells]

    def encode_in_chunks(self, pixels: Tensor, salient: Collection[int]) -> tuple[Tensor, dict[int, Tensor]]:
        """One crop's activations fit a CPU's cache, while an accelerator needs several crops to be busy."""
        if self.device.type != "meta":  # An offloaded model reports "meta", and moves its inputs itself.
            pixels = pixels.to(self.device)
        chunks = pixels.to(self.dtype).split(1 if pixels.device.type == "cpu" else 32)
        features, saliency = zip(*(self.encode_crops(chunk, salient) for chunk in chunks), strict=True)
        return torch.cat(features), {layer: torch.cat([part[layer] for part in saliency]) for layer in salient}

    def read_images(self, input_ids: Tensor, **inputs: Any) -> list[list[Picture]]:
        """Encode a batch's images, and return each row's pictures. `inputs` are the processor's other outputs."""
        rows, method = input_ids.tolist(), self.current_method()
        plans = [] if inputs.get("pixel_values") is None else self.plan_images(self.config, rows, inputs)
        dealt = deal_images(plans, rows, self.config.image_token_id)
        if not plans:
            return [[] for _ in rows]
        crops, counts = inputs["pixel_values"].flatten(0, -4), [len(plan.crops) for plan in plans]
        pixels = [crops[[crop for index in row for crop in plans[index].crops]] for row in dealt if row]
        features, saliency = self.encode_in_chunks(torch.cat(pixels), method.saliency_layers)
        pictures, start = [], 0
        for plan, own in zip(plans, features.split(counts), strict=True):
            cells, start = torch.tensor(plan.cells), start + len(own)
            maps = {layer: values[start - len(own) : start] for layer, values in saliency.items()}
            pictures.append(Picture(self.arrange(own, cells), cells, own.shape[1], maps))
        if distorted := [copy for copy in map(method.distort, pixels) if copy is not None]:
            features, _ = self.encode_in_chunks(torch.cat(distorted), ())
            for picture, own in zip(pictures, features.split(counts), strict=True):
                picture.distorted = self.arrange(own, picture.cells)
        return [[pictures[index] for index in row] for row in dealt]
